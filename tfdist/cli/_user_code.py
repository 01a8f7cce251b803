"""Calling the function that a config names. Its failures become one message each."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tfdist.errors import InputError, did_you_mean


def import_function(reference: str, folder: str, key: str) -> Callable[..., Any]:
    """Import "module:function", or "file.py:function" relative to `folder`.

    `key` is the config key that holds `reference`, for error messages.
    """
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        module = _run_file(Path(os.path.abspath(Path(folder, os.path.expanduser(place)))), key)
    else:
        module = _import_module(place, folder, key)
    function = getattr(module, name, None)
    if not callable(function):
        nearest = did_you_mean(name, (k for k, value in vars(module).items() if callable(value)))
        raise InputError(f'{key}: {place} has no function "{name}".{nearest}')
    return function


def build_model(
    function: Callable[..., Any], reference: str, /, *arguments: Any, **keywords: Any
) -> Any:
    import keras

    try:
        model = function(*arguments, **keywords)
    except Exception as error:
        raise _failure(f"{reference}(...)", error, function.__module__) from error
    if not isinstance(model, keras.Model) or not model.compiled:
        got = "one that is not compiled" if isinstance(model, keras.Model) else type(model).__name__
        raise InputError(f"{reference} must return a compiled Keras model; it returned {got}.")
    return model


def _import_module(name: str, folder: str, key: str) -> ModuleType:
    _search_first(folder, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if f"{name}.".startswith(f"{missing}."):
            raise InputError(
                f'{key}: there is no module "{name}" in {folder}, in the working '
                "directory or among the installed packages."
            ) from None
        raise _failure(f"Importing {name}", error, name) from error


def _run_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. A path starts from the config's folder.")
    _search_first(str(path.parent))
    # Not under its own name, which an imported module may have already.
    spec = importlib.util.spec_from_file_location(f"_tfdist_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise _failure(f"Importing {path.name}", error, spec.name) from error
    return module


def _search_first(*folders: str) -> None:
    """Put folders first on `sys.path` for good, since a function may import when it is called."""
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def _failure(action: str, error: Exception, module_name: str) -> InputError:
    """Return an error that names the last line reached in the user's module, not a traceback."""
    places = [
        f" at {frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == module_name
    ]
    return InputError(f"{action} failed{''.join(places[-1:])}: {type(error).__name__}: {error}")
