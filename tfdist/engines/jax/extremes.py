"""Keeping the gradient of a max or a min right on a CPU.

That gradient goes to the elements that equal the max. XLA fuses a value's arithmetic into each of
its readers, and may round each copy differently, so that no element equals it. Behind a barrier
the value is computed once, and the max and the comparison read the same memory.
"""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Literal, Var

from tfdist.engines.jax.equations import CARRIERS, all_equations, edited

_EXTREMES = ("reduce_max", "reduce_min")


def with_barriers(jaxpr: Any) -> Any:
    """Put a barrier before each max or min whose input the jaxpr also compares."""
    return edited(jaxpr, _with_barriers) if compares_with_extreme(jaxpr) else jaxpr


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


def _with_barriers(given: list[Any]) -> list[Any]:
    comparisons = (each for each in given if each.primitive.name == "eq")
    compared = {variable for each in comparisons for variable in _variables_read(each)}
    equations, stored = [], dict[Any, Any]()
    for equation in given:
        if equation.primitive.name in _EXTREMES:
            for variable in (_variables_read(equation) & compared) - stored.keys():
                stored[variable] = Var(variable.aval)
                barrier = jax.make_jaxpr(jax.lax.optimization_barrier)(0.0).eqns[0]
                equations.append(barrier.replace(invars=[variable], outvars=[stored[variable]]))
        inputs = [v if isinstance(v, Literal) else stored.get(v, v) for v in equation.invars]
        equations.append(equation.replace(invars=inputs))
    return equations


def _variables_read(equation: Any) -> set[Any]:
    return {variable for variable in equation.invars if not isinstance(variable, Literal)}
