"""Keeping the gradient of a max or a min right on a CPU.

That gradient goes to the elements that equal the max. XLA fuses a value's arithmetic into each of
its readers, and may round each copy differently, so that no element equals it. Behind a barrier
the value is computed once, and the max and the comparison read the same memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal, Var, jaxpr_as_fun

from tfdist.engines.jax.equations import CARRIERS, all_equations

_EXTREMES = ("reduce_max", "reduce_min")


def with_barriers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to put a barrier before each max or min whose input it also compares."""

    def traced_again(*arguments: Any) -> Any:
        # Jitted, so that evaluating the trace is one call and not one for each equation.
        trace, results = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        if compares_with_extreme(trace):
            trace = _with_barriers(trace)
        flat = jaxpr_as_fun(trace)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return traced_again


def compares_with_extreme(jaxpr: Any) -> bool:
    """Return whether a jaxpr tests elements for equality with a max or min, with no barrier."""
    if not any(equation.primitive.name in _EXTREMES for equation in all_equations(jaxpr)):
        return False
    extremes: set[Any] = set()
    stored: set[Any] = set()
    for equation in all_equations(jaxpr, live_only=True):  # a softmax leaves a dead comparison
        name, read = equation.primitive.name, _variables_read(equation)
        if name == "optimization_barrier":
            stored.update(equation.outvars)
        elif name == "eq" and read & extremes and not read & stored:
            return True
        elif name in _EXTREMES or (read & extremes and name in CARRIERS):
            extremes.update(equation.outvars)
    return False


def _with_barriers(jaxpr: Any) -> Any:
    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:
        return jaxpr.replace(jaxpr=_with_barriers(jaxpr.jaxpr))
    comparisons = (each for each in jaxpr.eqns if each.primitive.name == "eq")
    compared = {variable for each in comparisons for variable in _variables_read(each)}
    equations, stored = [], dict[Any, Any]()
    for equation in jaxpr.eqns:
        if equation.primitive.name in _EXTREMES:
            for variable in (_variables_read(equation) & compared) - stored.keys():
                stored[variable] = Var(variable.aval)
                barrier = jax.make_jaxpr(jax.lax.optimization_barrier)(0.0).eqns[0]
                equations.append(barrier.replace(invars=[variable], outvars=[stored[variable]]))
        inputs = [v if isinstance(v, Literal) else stored.get(v, v) for v in equation.invars]
        parameters = {name: _inside(value) for name, value in equation.params.items()}
        equations.append(equation.replace(invars=inputs, params=parameters))
    return jaxpr.replace(eqns=equations)


def _inside(parameter: Any) -> Any:
    if type(parameter) is tuple:  # the branches of a `cond`
        return tuple(map(_inside, parameter))
    return _with_barriers(parameter) if hasattr(parameter, "eqns") else parameter


def _variables_read(equation: Any) -> set[Any]:
    return {variable for variable in equation.invars if not isinstance(variable, Literal)}
