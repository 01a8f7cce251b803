"""Variables that have a shape and a way to get their value, and no memory yet.

Keras has no public way to make one, so this file sets private attributes of its variables.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfdist.model.unallocated import Unallocated, is_lazy

# Smaller ones, such as seeds, counters and metrics, cost less than the bookkeeping would.
_LEAST_VALUES = 1024
_Plain = keras.Variable
_initialize = _Plain._initialize_with_initializer
_deferring = threading.local()


@contextmanager
def lazy() -> Iterator[None]:
    """Create variables without memory in this context. Reading one here does not allocate it."""
    outer = getattr(_deferring, "on", False), _Plain._initialize_with_initializer
    _deferring.on, _Plain._initialize_with_initializer = True, _defer
    try:
        yield
    finally:
        _deferring.on, _Plain._initialize_with_initializer = outer


def is_sharded(variable: Any) -> bool:
    return is_lazy(variable) and isinstance(variable.stored, Parts)


def make_lazy(variable: keras.Variable, stored: Any) -> None:
    """Free a variable's memory and make it lazy, with its value in `stored`."""
    if not is_lazy(variable):
        _make_lazy(variable, None)
    variable.stored = stored


@dataclass(frozen=True)
class Parts:
    """An array that is split over a mesh, for a variable that cannot hold it itself.

    That is so on TensorFlow, and on JAX where the array is padded. `slot` has its sharding.
    """

    array: Any
    slot: Any

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.slot.trim(np.asarray(self.array))[index]


class LazyVariable(Unallocated):
    """A variable that has no memory until it is needed.

    An engine allocates it where the plan says. Any other use allocates it on the default device.

    Only `numpy` and `assign` leave it lazy, so weights can be saved and loaded one at a time.
    """

    def numpy(self) -> np.ndarray:
        return np.array(self.compute())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if _backend().is_traced(value) or _current_scope() is not None:
            return _Plain.assign(self, value)
        if not is_lazy(self):  # as in `w.assign(w * 2)`, where reading it has given it memory
            return self.assign(value)
        self.store(np.array(value, self._dtype))
        return value

    def store(self, array: Any) -> None:
        if tuple(array.shape) != self._shape:
            raise ValueError(
                f'The variable "{self.path}" has shape {self._shape}, so it cannot take a value of '
                f"shape {tuple(array.shape)}."
            )
        self.stored = array

    @property
    def value(self) -> Any:
        if (scope := _current_scope()) and (scoped := scope.get_current_value(self)) is not None:
            return self._maybe_autocast(scoped)
        if getattr(_deferring, "on", False):
            return self._maybe_autocast(_backend().peek(self))
        _backend().allocate(self)
        return self.value

    def _direct_assign(self, value: Any) -> None:
        self.value.assign(value)  # in a TensorFlow graph


def _defer(variable: keras.Variable, initializer: Any) -> None:
    if getattr(_deferring, "on", False) and math.prod(variable.shape) >= _LEAST_VALUES:
        _make_lazy(variable, initializer)
    else:
        _initialize(variable, initializer)


def _make_lazy(variable: keras.Variable, initializer: Any) -> None:
    variable.stand_in = _backend().stand_in(variable)
    variable.__class__, variable._value = LazyVariable, None
    variable.initializer, variable.stored = initializer, None


def _current_scope() -> Any:
    with keras.StatelessScope(initialize_variables=False) as probe:
        return probe.original_scope


def _backend() -> Any:
    if keras.backend.backend() == "jax":
        from tfdist.model import lazy_jax

        return lazy_jax
    from tfdist.model import lazy_tf

    return lazy_tf
