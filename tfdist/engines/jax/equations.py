"""Reading a traced program."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Literal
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


def compares_with_extreme(jaxpr: Any) -> bool:
    """Whether it looks for the elements that equal a max or a min, as their gradients do."""
    extremes: set[Any] = set()
    for equation in all_equations(jaxpr, live_only=True):  # a softmax leaves a dead comparison
        name = equation.primitive.name
        reads_extreme = any(not isinstance(v, Literal) and v in extremes for v in equation.invars)
        if reads_extreme and name == "eq":
            return True
        if name in ("reduce_max", "reduce_min") or (reads_extreme and name in CARRIERS):
            extremes.update(equation.outvars)
    return False
