"""Helpers for walking a jaxpr's equations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

# Primitives that hand the values of their first input on unchanged.
CARRIERS = {"convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "copy"}


def all_equations(jaxpr: Any, live_only: bool = False) -> Iterator[Any]:
    if live_only:  # at each level, because JAX does not prune inside a loop
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    for equation in jaxpr.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from all_equations(parameter, live_only)
