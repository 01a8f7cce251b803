"""Finding the globals and closure contents that callbacks' code refers to."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from keras.callbacks import Callback


def user_functions(callbacks: Iterable[Callback]) -> list[FunctionType]:
    """Return the callbacks' methods and the functions they hold, except Keras's and tfdist's."""
    found = []
    for callback in callbacks:
        for owner in (callback, *type(callback).__mro__):
            for value in vars(owner).values():
                value = value.func if isinstance(value, partial) else value
                value = getattr(value, "__func__", value) if callable(value) else value
                if isinstance(value, FunctionType) and _package(value) not in ("keras", "tfdist"):
                    found.append(value)
    return found


def referenced_objects(functions: Iterable[FunctionType]) -> dict[str, Any]:
    """Return the functions' globals and closure contents by name, following same-module helpers."""
    found: dict[str, Any] = {}
    pending = list(dict.fromkeys(functions))
    for function in pending:
        for name, value in _references(function):
            while found.setdefault(name, value) is not value:
                name += "'"
            is_helper = isinstance(value, FunctionType) and value.__module__ == function.__module__
            if is_helper and value not in pending:
                pending.append(value)
    return found


def is_library(kind: type) -> bool:
    """Return whether a class comes from Python or an installed package, not the user's code."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    known = _package(kind) in sys.stdlib_module_names or _package(kind) in ("keras", "tfdist")
    return known or "site-packages" in file or "dist-packages" in file


def library_attributes(callback: Callback) -> set[str]:
    """Return the names used by the methods of the callback's classes that come from a library."""
    members = [
        v for kind in type(callback).__mro__ if is_library(kind) for v in vars(kind).values()
    ]
    functions = [getattr(member, "fget", member) for member in members]
    return {name for f in functions if isinstance(f, FunctionType) for name in f.__code__.co_names}


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _references(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    for name in _global_names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)
