"""Helpers for walking and rewriting a jaxpr's equations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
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


def rewritten(
    function: Callable[..., Any], rewrites: Sequence[Callable[[Any], Any]]
) -> Callable[..., Any]:
    """Wrap `function` so that it is traced, and each rewrite in turn replaces its jaxpr."""

    def traced_again(*arguments: Any) -> Any:
        # Jitted, so that evaluating the trace is one call and not one for each equation.
        trace, results = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        for rewrite in rewrites:
            trace = rewrite(trace)
        flat = jaxpr_as_fun(trace)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return traced_again if rewrites else function


def edited(jaxpr: Any, edit: Callable[[list[Any]], list[Any]]) -> Any:
    """Return a jaxpr in which `edit` has replaced the list of equations at each level."""
    if type(jaxpr) is tuple:  # the branches of a `cond`
        return tuple(edited(each, edit) for each in jaxpr)
    if not hasattr(jaxpr, "eqns"):
        return jaxpr
    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:
        return jaxpr.replace(jaxpr=edited(jaxpr.jaxpr, edit))
    equations = [
        each.replace(params={name: edited(value, edit) for name, value in each.params.items()})
        for each in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=edit(equations))
