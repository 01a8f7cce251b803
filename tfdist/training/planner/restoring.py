"""Undoing steps that were run only to be timed. It reads private attributes of variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from tfdist.engines.interrupts import uninterrupted
from tfdist.model.lazy import is_sharded, make_lazy
from tfdist.model.unallocated import is_lazy


@contextmanager
def restoring(variables: Iterable[keras.Variable]) -> Iterator[None]:
    """Restore each variable's value and placement on exit, and make lazy ones lazy again."""
    restorers = list(map(_restorer, variables))
    try:
        yield
    finally:
        with uninterrupted():
            for restore in restorers:
                restore()


def _restorer(variable: keras.Variable) -> Callable[[], None]:
    if not isinstance(variable, keras.Variable):  # TensorFlow's own, which a step may have found
        return partial(variable.assign, variable.numpy())
    value, kind, attributes = _host_copy(variable), type(variable), dict(vars(variable))
    held = variable._value if keras.backend.backend() == "tensorflow" else None
    split = getattr(held, "tfdist_split", None)

    stand_in = attributes.get("stand_in") if keras.backend.backend() == "tensorflow" else None

    def restore() -> None:
        if stand_in is not None and variable._value is stand_in:  # it was given memory in place
            make_lazy(variable, None)
        if held is not None:
            from tfdist.model.lazy_tf import allocate

            if variable._value is not held:  # a split has moved it, and freed its old memory
                allocate(variable, held.device)
                attributes["_value"] = variable._value
            variable._value.tfdist_split = split
        variable.__class__ = kind
        vars(variable).clear()
        vars(variable).update(attributes)
        if value is not None:
            variable.assign(value)

    return restore


def _host_copy(variable: keras.Variable) -> Any:
    """Return a host copy of the value, or None if steps cannot change what it is computed from."""
    if not is_lazy(variable):
        return variable.numpy().copy()
    if variable.stored is None and not variable.repeatable:
        variable.compute()  # which draws it once, and stores it
    if keras.backend.backend() == "jax":
        from tfdist.engines.mesh.state import is_split

        return variable.numpy() if is_split(variable) else None
    return variable.numpy() if is_sharded(variable) else None
