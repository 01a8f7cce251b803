"""The JAX backend of lazy variables."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from tfdist.model.unallocated import Unallocated, fill


def stand_in(variable: Unallocated) -> None:
    return None


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def peek(variable: Unallocated) -> Any:
    """Return a value without allocating the variable.

    In a trace it is zeros, since a trace under `lazy` is only inspected and never run.
    """
    if is_traced(jnp.zeros(())):
        return jnp.zeros(variable.shape, variable._dtype)
    return jnp.asarray(variable.compute())


def allocate(variable: Unallocated) -> None:
    with jax.ensure_compile_time_eval():
        fill(variable, jnp.asarray(variable.compute(), variable._dtype))
