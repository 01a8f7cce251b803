"""Read a YAML file without two of its surprises: repeated keys, and 1e-3 taken for text."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from tfdist.errors import InputError

MAX_BYTES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'"{key.value}" is set twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml(path: Path, kind: str, example: str) -> dict[Any, Any]:
    """Return the mapping in a YAML file, or raise InputError.

    Error messages call it a `kind` file, and refer the user to `example`.
    """
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}. Start from {example}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1000} kB, too large for a {kind} file.")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} holds a value that YAML cannot read: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f'{path} must hold "key: value" lines, as {example} does.')
    return content
