"""Encoding callbacks' values as plain data, and decoding them back into live objects.

A value that is not plain data is written as a dict tagged with `_KIND`.
"""

from __future__ import annotations

import datetime
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from tfdist.packing import fingerprint, pack
from tfdist.training.checkpoints.folder import StoredArray
from tfdist.training.checkpoints.mentions import is_library

_KIND = "tfdist kind"
# By name: the class, and the functions to and from plain data.
_CONVERTED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda t: t.total_seconds(),
        lambda s: datetime.timedelta(0, s),
    ),
    "path": (Path, str, Path),
}
# An object with one of these is a tool, such as a file or a traced function, and holds no results.
_TOOL_METHODS = ("__call__", "close", "write", "writerow")
MISSING: Any = object()


class Unrestorable(Exception):
    """Raised for a saved value that cannot be restored. The message is its class name."""


@dataclass
class DeferredValue:
    """A variable's value, copied to the host only when it is written."""

    variable: Any

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.variable.numpy(), dtype)


class Encoder:
    """An encoder for one value, which records the variables and opaque objects found in it.

    Args:
        known: The names of the model's parts, by id. These are saved with the model.
        old: The ids of the opaque objects that were there before training, or None if training
            has not begun.
    """

    def __init__(self, known: Mapping[int, str], old: Mapping[int, Any] | None) -> None:
        self._known, self._old = known, old
        self._enclosing: list[int] = []
        self.opaque: dict[int, Any] = {}
        self.variables: list[Any] = []
        self.has_new_tool = False
        # The classes of objects whose state cannot be saved.
        self.lost: list[str] = []

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
            return value
        if id(value) in self._known:
            return _tagged("part of the model", self._known[id(value)])
        if id(value) in self._enclosing:
            return _tagged("kept", type(value).__name__)
        self._enclosing.append(id(value))
        encoded = self._encode_object(value)
        self._enclosing.pop()
        return encoded

    def _encode_object(self, value: Any) -> Any:
        name = type(value).__name__
        if isinstance(value, dict) and is_plain(list(value)):
            return {key: self.encode(item) for key, item in value.items()}
        if isinstance(value, deque):
            return deque(map(self.encode, value), value.maxlen)
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, tuple):
            items = tuple(map(self.encode, value))
            return _tagged("named tuple", name, items) if hasattr(value, "_fields") else items
        if is_variable(value):
            self.variables.append(value)
            return _tagged("variable", isinstance(value, keras.Variable), DeferredValue(value))
        if is_generator(value):
            return _tagged("generator", name, _generator_state(value))
        if (variables := variables_of(value)) is not None:
            own = {at: self.encode(v) for at, v in enumerate(variables) if id(v) not in self._known}
            return _tagged("variables", name, own)
        for kind, (cls, to_plain, _) in _CONVERTED.items():
            if isinstance(value, cls):
                return _tagged("converted", kind, to_plain(value))
        if isinstance(value, SimpleNamespace) or _is_users_object(value):
            return _tagged("object", name, self.encode(vars(value)))
        if is_plain(value):
            return value
        return self._encode_opaque(value, name)

    def _encode_opaque(self, value: Any, name: str) -> Any:
        # A table may be changed in place.
        contents = fingerprint([value.to_numpy()]) if hasattr(value, "iloc") else None
        self.opaque[id(value)] = value, contents
        if self._old is None:
            return _tagged("kept", name)
        advances = isinstance(value, Iterator) and not hasattr(value, "write")
        if not advances and self._old.get(id(value), (None, MISSING))[1] == contents:
            return _tagged("kept", name)
        if not advances and any(hasattr(value, method) for method in _TOOL_METHODS):
            self.has_new_tool = True
        else:
            self.lost.append(name)
        return _tagged("lost", name)


class Decoder:
    """A decoder that restores encoded values into live objects.

    `known` has the model's parts by name, and `classes` the classes that may be instantiated.
    """

    def __init__(self, known: Mapping[str, Any], classes: Mapping[str, Any]) -> None:
        self._known, self._classes = known, classes

    def decode(self, saved: Any, current: Any = MISSING) -> Any:
        """Return the saved value, refilling `current` if it is a container, variable or RNG.

        Raises:
            Unrestorable: If it needs an object that is not there.
        """
        if isinstance(saved, dict) and _KIND in saved:
            return self._decode_tagged(saved[_KIND], saved["content"], current)
        if is_variable(current) and isinstance(saved, StoredArray | np.ndarray | np.generic):
            current.assign(np.asarray(saved))  # as checkpoint format 1 has it
            return current
        if isinstance(saved, dict):
            old = current if isinstance(current, dict) else type(saved)()
            missing = getattr(old, "default_factory", None) or (lambda: MISSING)
            items = {key: self.decode(item, old.get(key, missing())) for key, item in saved.items()}
            old.clear()
            old.update(items)
            return old
        if isinstance(saved, list | tuple | deque):
            olds = iter(list(current) if isinstance(current, list | tuple | deque) else ())
            values = [self.decode(item, next(olds, MISSING)) for item in saved]
            if isinstance(saved, tuple):
                return tuple(values)
            fresh: Any = deque(maxlen=saved.maxlen) if isinstance(saved, deque) else []
            filled = current if isinstance(current, type(saved)) else fresh
            filled.clear()
            filled.extend(values)
            return filled
        if isinstance(saved, set):
            return set(saved)
        return np.array(saved) if isinstance(saved, StoredArray | np.ndarray) else saved

    def _decode_tagged(self, kind: str, content: Any, current: Any) -> Any:
        name = content[0]
        is_same_class = current is not MISSING and type(current).__name__ == name
        cls: Any = type(current) if is_same_class else self._classes.get(name)
        match kind, content:
            case "part of the model", _ if name in self._known:
                return self._known[name]
            case "kept", _ if is_same_class:
                return current
            case "converted", [_, plain]:
                return _CONVERTED[name][2](plain)
            case "generator", [_, state]:
                return _restored_generator(name, self.decode(state), is_same_class and current)
            case "variable", [is_from_keras, value]:
                array = np.asarray(value)
                if is_variable(current) and tuple(current.shape) == array.shape:
                    current.assign(array)
                    return current
                if not is_from_keras:
                    raise Unrestorable("tf.Variable")
                return keras.Variable(array, dtype=array.dtype.name, trainable=False)
            case "variables", [_, own] if is_same_class:
                variables = variables_of(current) or []
                if all(at < len(variables) for at in own):
                    for at, each in own.items():
                        if self.decode(each, variables[at]) is not variables[at]:
                            raise Unrestorable(name)
                    return current
            case "named tuple", [_, items] if hasattr(cls, "_fields"):
                return cls(*self.decode(items, current))
            case "object", [_, attributes] if isinstance(cls, type):
                target = current if is_same_class else object.__new__(cls)
                self.decode(attributes, vars(target))
                return target
        raise Unrestorable(name)


def digest(encoded: Any) -> str:
    return repr(pack(encoded, lambda raw: fingerprint([raw])))


def is_plain(value: Any) -> bool:
    try:
        pack(value, lambda raw: 0)
    except (TypeError, RecursionError):
        return False
    return True


def is_variable(value: Any) -> bool:
    is_tensor = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    return is_tensor and hasattr(value, "assign")


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def variables_of(value: Any) -> list[Any] | None:
    """Return the variables of an object that has no other state, or None for any other object."""
    if isinstance(value, keras.Layer | keras.Metric | keras.Optimizer):
        return list(value.variables)
    is_tensorflows = type(value).__name__ == "Generator" and not is_generator(value)
    if is_tensorflows or isinstance(value, keras.random.SeedGenerator):
        return [value.state] if is_variable(getattr(value, "state", None)) else None
    return None


def _tagged(kind: str, *content: Any) -> dict[str, Any]:
    return {_KIND: kind, "content": content}


def _is_users_object(value: Any) -> bool:
    bases = [each for each in type(value).__mro__ if each.__module__ not in ("abc", "typing")]
    return len(bases) > 1 and hasattr(value, "__dict__") and not any(map(is_library, bases[:-1]))


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _restored_generator(name: str, state: Any, current: Any) -> Any:
    if isinstance(state, tuple):
        generator = current or random.Random()
        generator.setstate(state)
        return generator
    bits = getattr(np.random, state["bit_generator"], None)
    if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):
        raise Unrestorable(name)
    if name == "RandomState":
        generator = current or np.random.RandomState(bits())
        generator.set_state(state)
    else:
        generator = current or np.random.Generator(bits())
        generator.bit_generator.state = state
    return generator
