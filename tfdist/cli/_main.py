"""Parse the command line, run one command, and report its result or its error."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags

import tfdist
from tfdist.cli import _doctor, _fit, _plan, _predict
from tfdist.errors import InputError, TfdistError, did_you_mean

# A command is a module with a docstring, USAGE, define_flags(values), run(values) -> result,
# and describe(result) -> text. A result whose "ok" is false is a failure.
COMMANDS: dict[str, ModuleType] = {
    "doctor": _doctor,
    "plan": _plan,
    "fit": _fit,
    "predict": _predict,
}

EXTRA_OF_MODULE = {
    "bs4": "survival",
    "importlib_resources": "tfds",
    "jax": "jax",
    "lifelines": "survival",
    "matplotlib": "survival",
    "pandas": "survival",
    "pyarrow": "survival",
    "scipy": "survival",
    "tensorflow": "tensorflow",
    "tensorflow_datasets": "tfds",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tfdist` with these arguments (by default the process's) and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a cause's name
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            return 0 if _dispatch(arguments) else 1
    except (TfdistError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        extra = EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        fix = f'In the tfdist folder, run: pip install ".[{extra}]"'
        print(f"error: This command needs {error.name}. {fix}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _dispatch(arguments: list[str]) -> bool:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_overview())
        return True
    name = arguments[0]
    if name == "--version":
        from importlib.metadata import version

        print(f"tfdist {version('tfdist')}")
        return True
    if name not in COMMANDS:
        raise InputError(
            f'"{name}" is not a command.{did_you_mean(name, COMMANDS)} '
            f"The first argument is one of: {', '.join(COMMANDS)}."
        )
    command, values = COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    flags.DEFINE_bool("json", False, "Print only the result, as JSON.", flag_values=values)
    if {"-h", "--help"} & set(arguments):
        print(_help(command, values))
        return True
    _parse(values, arguments)
    # Under a launcher only rank 0 prints, except that each rank's doctor reports on its own host.
    output = sys.stdout if tfdist.is_chief() else sys.stderr if name == "doctor" else io.StringIO()
    # Progress, and whatever a user's own model prints, must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if values.json and output is sys.stdout else output):
        result = command.run(values)
    print(json.dumps(result, indent=2) if values.json else command.describe(result), file=output)
    return bool(result.get("ok", True))


def _parse(values: flags.FlagValues, arguments: list[str]) -> None:
    see_help = f"See: tfdist {arguments[0]} --help"
    try:
        _, *stray = values(arguments)
    except flags.UnrecognizedFlagError as error:
        nearest = did_you_mean(f"--{error.flagname}", (f"--{name}" for name in values))
        raise InputError(f"There is no flag --{error.flagname}.{nearest} {see_help}") from None
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}. {see_help}") from None
    if stray:
        raise InputError(f'"{stray[0]}" belongs to no flag. {see_help}')


def _overview() -> str:
    commands = "\n".join(f"  {name:9}{command.__doc__}" for name, command in COMMANDS.items())
    return f"usage: tfdist COMMAND [flags]\n\n{commands}\n\nFor its flags: tfdist COMMAND --help"


def _help(command: ModuleType, values: flags.FlagValues) -> str:
    lines = [
        textwrap.fill(
            values[name].help or "", 80, initial_indent=f"  --{name:14}", subsequent_indent=" " * 18
        )
        for name in values
    ]
    return "\n".join([f"usage: {command.USAGE}", "", command.__doc__ or "", "", *lines])
