"""Turn nested dictionaries into dataclasses, refusing each unknown key and wrong value by name."""

from __future__ import annotations

import dataclasses
import math
import reprlib
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from tfdist.errors import InputError, did_you_mean

T = TypeVar("T")

_PLAIN_TYPES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text (in quotes, if it looks like a number or a yes or no)",
    dict: "a mapping of names to values",
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A limit on a value, attached to its type with `Annotated`."""

    holds: Callable[[Any], bool]
    expected: str


def build(section: type[T], given: object, locate: Callable[[str], str], prefix: str = "") -> T:
    """Return the dataclass `section` built from a mapping, or raise InputError for a bad key.

    `locate` turns a dotted key into the words that tell the user where it was set.
    """
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise InputError(f"{locate(prefix[:-1])} must hold keys with values; got {_show(given)}.")
    hints = typing.get_type_hints(section, include_extras=True)
    values = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if name not in hints:
            raise InputError(
                f"{locate(key)} is unknown.{_nearest_key(name, hints)} "
                f"The keys here are: {', '.join(hints)}."
            )
        if dataclasses.is_dataclass(hints[name]):
            values[name] = build(hints[name], value, locate, f"{key}.")
        elif _fits(hints[name], value):
            values[name] = value
        else:
            raise InputError(f"{locate(key)} must be {_expected(hints[name])}; got {_show(value)}.")
    return section(**values)


def _nearest_key(name: object, hints: dict[str, Any]) -> str:
    """Return a hint for an unknown key: the section it belongs under, or a near spelling."""
    for section, hint in hints.items():
        if dataclasses.is_dataclass(hint) and name in typing.get_type_hints(hint):
            return f' It belongs under "{section}".'
    return did_you_mean(name, hints)


def _fits(hint: Any, value: object) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _fits(arguments[0], value) and arguments[1].holds(value)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(option, value) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_fits(arguments[0], item) for item in value)
    if hint is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is (origin or hint)


def _expected(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return arguments[1].expected
    if origin in (typing.Union, types.UnionType):
        return ", or ".join("null" if a is type(None) else _expected(a) for a in arguments)
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in arguments)
    if origin is list:
        return f"a list in [brackets], each item {_expected(arguments[0])}"
    return _PLAIN_TYPES[origin or hint]


def _show(value: object) -> str:
    return "nothing" if value is None else reprlib.repr(value)
