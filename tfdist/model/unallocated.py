"""The part of a lazy variable that is the same on every backend: where its value comes from."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np


class Unallocated(keras.Variable):
    """A variable with no memory on any device. `LazyVariable` adds what needs a backend."""

    initializer: Any
    # Used instead of the initializer if set: a host array, or a sliceable one in a file.
    stored: Any
    # On TensorFlow, a variable with no memory, for graphs to read and optimizers to know it by.
    stand_in: Any

    @property
    def repeatable(self) -> bool:
        """Whether the initializer gives the same values each time, and can be compiled."""
        seed = getattr(self.initializer, "seed", None)
        plain = type(self.initializer).__module__.startswith("keras.")
        return plain and not isinstance(seed, keras.random.SeedGenerator)

    def compute(self) -> Any:
        """Return the value without keeping it on any device."""
        if self.stored is not None:
            return np.asarray(self.stored[...]).astype(self._dtype, copy=False)
        value = self.initializer(self._shape, dtype=self._dtype)
        if not self.repeatable:
            self.stored = np.asarray(value)
        return value


def is_lazy(variable: Any) -> bool:
    return isinstance(variable, Unallocated)


def fill(variable: keras.Variable, value: Any) -> None:
    """Make `value` the variable's backend value, with no copy or move. A lazy one becomes plain."""
    if is_lazy(variable):
        variable.__class__ = keras.Variable
        del variable.initializer, variable.stored, variable.stand_in
    variable._value = value
