"""Following a batch's rows through a jaxpr, to learn how each value depends on the batch.

The same function is traced at several batch sizes, and the traces are read side by side. An axis
whose length differs between them holds rows, and a constant that differs is the batch size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tfdist.engines.jax.row_axes import RULES, SUMMED, makes_rows, written_operand
from tfdist.planning.splitting import Unproven

_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"}
# Parameters that only repeat the result's shape.
_SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}
# Constants with more elements than this are not computed. A shape has fewer.
_FOLDED_ELEMENTS = 8

# The operands in which a primitive is linear, all of them together.
_LINEAR_OPERANDS = {
    """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum name neg pad
    reduce_sum reduce_window_sum reshape rev sharding_constraint slice split squeeze stack
    stop_gradient sub tile transpose unstack""": slice(None),
    "dynamic_slice gather select_and_scatter_add": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_LINEAR = {name: part for names, part in _LINEAR_OPERANDS.items() for name in names.split()}
_PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated"}


@dataclass(frozen=True, kw_only=True)
class RowDependence:
    """How a value depends on a batch of n rows. It is n ** `power` times one of three things.

    If its shape has a row axis: an array in which each entry depends on its own row alone. If it is
    `pooled`: a mean over the rows. Otherwise: something that is the same for any batch. So without
    a row axis, power 0 is a mean over the rows, and power 1 is a sum.
    """

    power: int = 0
    pooled: bool = False
    # Zero fits any power.
    zero: bool = False
    # Whether it comes from a seed generator, which gives each micro-batch numbers of its own.
    seeded: bool = False
    # The position of the variable whose value this is; with power 1, that value plus a sum.
    variable: int | None = None
    # If set, none of the above is known.
    unproven: Unproven | None = None
    # The op that last changed `power` or `pooled`.
    cause: Unproven | None = field(default=None, compare=False)
    # A constant's value in each trace.
    values: Sequence[np.ndarray] | None = field(default=None, compare=False)

    @property
    def plain(self) -> bool:
        """Whether a micro-batch computes the same value as the whole batch does."""
        return not (self.power or self.pooled or self.unproven)

    @property
    def is_sum(self) -> bool:
        return self.power == 1 and self.variable is None


class NotProven(Exception):
    """Raised when a proof fails. Its argument is the `Unproven` op."""


class RowFlow:
    """An analysis that finds each value's `RowDependence` from traces at several batch sizes.

    `sizes` are the traces' numbers of rows. `owner_of` names the layer of an equation, if it can.
    """

    def __init__(self, sizes: Sequence[int], owner_of: Callable[[Any], str | None]) -> None:
        self._sizes, self._owner_of = sizes, owner_of

    def follow(
        self, traces: Sequence[Any], inputs: Sequence[RowDependence], at: Unproven
    ) -> list[RowDependence]:
        """Return the flows of a jaxpr's outputs, given its inputs'. `at` is the op that runs it.

        Raises NotProven if the traces differ in more than their sizes.
        """
        jaxprs = [getattr(trace, "jaxpr", trace) for trace in traces]
        if len({(len(j.constvars), len(j.invars), len(j.outvars)) for j in jaxprs}) > 1:
            raise NotProven(at)
        flows = dict(zip(jaxprs[0].invars, inputs, strict=True))
        closed_over = zip(*(getattr(trace, "consts", ()) for trace in traces), strict=True)
        constants = dict(zip(jaxprs[0].constvars, closed_over, strict=True))
        # Each variable's twins in the other traces, which must be wired as the first one is.
        twins = {v[0]: v for v in zip(*([*j.constvars, *j.invars] for j in jaxprs), strict=True)}

        def read(atoms: tuple[Any, ...], op: Unproven) -> RowDependence:
            if all(isinstance(atom, Literal) for atom in atoms):
                return self._constant([np.asarray(a.val, a.aval.dtype) for a in atoms], op)
            if isinstance(atoms[0], Literal) or twins.get(atoms[0]) != atoms:
                raise NotProven(op)
            if atoms[0] not in flows:
                flows[atoms[0]] = self._constant(constants[atoms[0]], op)
            return flows[atoms[0]]

        for equations in zip(*(jaxpr.eqns for jaxpr in jaxprs), strict=False):
            op = Unproven(self._owner_of(equations[0]) or at.owner, equations[0].primitive.name)
            if len({(e.primitive, len(e.invars), len(e.outvars)) for e in equations}) > 1:
                raise NotProven(op)
            given = [read(atoms, op) for atoms in zip(*(e.invars for e in equations), strict=True)]
            results = list(zip(*(equation.outvars for equation in equations), strict=True))
            for result, flow in zip(results, self._apply(equations, given, op), strict=True):
                twins[result[0]], flows[result[0]] = result, flow
        return [read(atoms, at) for atoms in zip(*(j.outvars for j in jaxprs), strict=True)]

    def _constant(self, values: Sequence[Any], op: Unproven) -> RowDependence:
        first, sizes = values[0], self._sizes
        if all(value is first for value in values) and math.prod(first.shape) > _FOLDED_ELEMENTS:
            return RowDependence()
        if jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key):
            values = list(map(jax.random.key_data, values))
            return replace(self._constant(values, op), values=None, zero=False)
        if any(isinstance(value, jax.core.Tracer) for value in values):
            return (
                RowDependence()
                if all(value is first for value in values)
                else RowDependence(unproven=op)
            )
        values = list(map(np.asarray, values))
        if len({value.shape for value in values}) > 1:
            return RowDependence(unproven=op)
        if len({value.tobytes() for value in values}) == 1:
            return RowDependence(zero=not values[0].any(), values=values)
        for power in (1, -1):
            units = [v.astype("float64") / n**power for v, n in zip(values, sizes, strict=True)]
            if np.allclose(units, units[0], rtol=3e-7, atol=0):  # float32's rounding
                return RowDependence(power=power, cause=op, values=values)
        return RowDependence(unproven=op, values=values)

    def _apply(
        self, equations: Sequence[Any], given: list[RowDependence], op: Unproven
    ) -> list[RowDependence]:
        first = equations[0]
        if op.op in _CALLS:
            key = "jaxpr" if "jaxpr" in first.params else "call_jaxpr"
            return self.follow([equation.params[key] for equation in equations], given, op)
        if op.op == "cond":
            return self._cond(equations, given, op)
        if op.op in ("scan", "while"):
            return self._loop(equations, given, op)
        if first.effects or not _same_parameters(equations, first.params.keys() - _SHAPES):
            flow = RowDependence(unproven=op)
        elif _is_foldable(equations, given):
            flow = self._constant([_fold(e, given, i) for i, e in enumerate(equations)], op)
        elif unproven := next((each.unproven for each in given if each.unproven), None):
            flow = RowDependence(unproven=unproven)
        else:
            flow = self._primitive(equations, given, op)
        return [flow] * len(first.outvars)

    def _cond(
        self, equations: Sequence[Any], given: list[RowDependence], op: Unproven
    ) -> list[RowDependence]:
        if not given[0].plain:
            return [RowDependence(unproven=given[0].unproven or op)] * len(equations[0].outvars)
        branches = zip(*(equation.params["branches"] for equation in equations), strict=True)
        results = [self.follow(branch, given[1:], op) for branch in branches]
        return [_join(each, op) for each in zip(*results, strict=True)]

    def _loop(
        self, equations: Sequence[Any], given: list[RowDependence], op: Unproven
    ) -> list[RowDependence]:
        """Follow a `scan` or `while`, widening the carry's flows until they reach a fixed point."""
        parameters, failed = (
            equations[0].params,
            [RowDependence(unproven=op)] * len(equations[0].outvars),
        )
        if op.op == "scan":
            if not _same_parameters(equations, ("length", "reverse", "num_consts", "num_carry")):
                return failed
            key, first, start = "jaxpr", 0, parameters["num_consts"]
            stop = start + parameters["num_carry"]
        else:
            key, first, stop = "body_jaxpr", parameters["cond_nconsts"], len(given)
            start = first + parameters["body_nconsts"]
        bodies = [equation.params[key] for equation in equations]
        changing = [_join([flow], op) for flow in given[start:]]
        carry, sliced = changing[: stop - start], changing[stop - start :]
        while True:
            results = self.follow(bodies, [*given[first:start], *carry, *sliced], op)
            widened = [_join(pair, op) for pair in zip(carry, results, strict=False)]
            if widened == carry:
                break
            carry = widened
        if op.op == "while":
            tests = [equation.params["cond_jaxpr"] for equation in equations]
            (goes_on,) = self.follow(tests, [*given[:first], *carry], op)
            if not goes_on.plain or tests[0].out_avals[0].shape:
                return failed
        return [*carry, *(_join([flow], op) for flow in results[len(carry) :])]

    def _primitive(
        self, equations: Sequence[Any], given: list[RowDependence], op: Unproven
    ) -> RowDependence:
        operands = [self._row_axes(v) for v in zip(*(e.invars for e in equations), strict=True)]
        results = [self._row_axes(v) for v in zip(*(e.outvars for e in equations), strict=True)]
        targets = self._targets(equations, operands)
        summed, has_rows = targets == {SUMMED}, any(results)
        if targets:
            apart = all(axes == ([] if summed else list(targets)) for axes in results)
            written = written_operand(equations[0])
            apart = apart and len(targets) == 1 and (written is None or bool(operands[written]))
        else:
            apart = all(makes_rows(equations[0], axes[0]) for axes in results if axes)
            # A fixed key would give every micro-batch the numbers of the batch's first rows.
            apart = apart and not (has_rows and op.op == "random_bits" and not given[0].seeded)
        pools = any(flow.pooled for flow in given)
        if not apart or any(len(axes) > 1 for axes in results) or (pools and (has_rows or summed)):
            # A mean that is spread back over the rows is blamed on the op that took it.
            return RowDependence(unproven=next((flow.cause for flow in given if flow.pooled), op))
        flow = _arithmetic(equations[0], given, summed, op)
        return replace(flow, seeded=any(each.seeded for each in given))

    def _targets(self, equations: Sequence[Any], operands: list[list[int]]) -> set[int | None]:
        """Return the axes of the result that the operands' rows go to."""
        rule, targets = RULES.get(equations[0].primitive.name), set()
        for position, axes in enumerate(operands):
            for axis in axes:
                for equation, size in zip(equations, self._sizes, strict=True):
                    target = rule(equation, position, axis) if rule else None
                    if target not in (None, SUMMED):
                        before = equation.invars[position].aval.shape[axis]
                        after = {result.aval.shape[target] for result in equation.outvars}
                        merges = equation.primitive.name == "reshape" and min(after) % size == 0
                        target = target if after == {before} or merges else None
                    targets.add(target)
        return targets

    def _row_axes(self, atoms: Sequence[Any]) -> list[int]:
        """Return the axes whose length differs between traces.

        One whose length is not a multiple of the rows is listed twice.
        """
        shapes, axes = [getattr(atom.aval, "shape", ()) for atom in atoms], []
        if len(set(map(len, shapes))) > 1:
            return [0, 0]
        for axis, lengths in enumerate(zip(*shapes, strict=True)):
            if len(set(lengths)) > 1:
                each_row = lengths[0] // self._sizes[0]
                axes += (
                    [axis] if lengths == tuple(each_row * n for n in self._sizes) else [axis] * 2
                )
        return axes


def _arithmetic(
    equation: Any, given: list[RowDependence], summed: bool, op: Unproven
) -> RowDependence:
    """Return how a primitive's result scales with the batch size.

    A sum over rows, or a multiple of the batch size, may pass only through what is linear in it.
    """
    name = op.op
    dtype: Any = equation.outvars[0].aval.dtype if equation.outvars else None
    if kept := _variable_kept(equation, given):
        return kept
    failed = RowDependence(unproven=next((f.cause for f in given if f.power and not f.pooled), op))
    if any(flow.variable is not None and flow.power for flow in given):
        return RowDependence(unproven=op)
    given = [replace(flow, variable=None, values=None) for flow in given]
    rounds = name in ("div", "convert_element_type") and not jnp.issubdtype(dtype, jnp.inexact)
    if name in _PRODUCTS and not rounds:
        left, right = given
        if right.pooled and (left.pooled or name == "div"):
            return failed
        if left.zero or (right.zero and name != "div"):
            return RowDependence(zero=True)
        power = left.power + (-right.power if name == "div" else right.power)
        cause = op if right.power or not left.cause else left.cause
        return _over_rows(
            RowDependence(power=power, pooled=left.pooled or right.pooled, cause=cause), summed, op
        )
    positions = range(len(given))[_LINEAR[name] if name in _LINEAR and not rounds else slice(0)]
    if not all(flow.plain for position, flow in enumerate(given) if position not in positions):
        return failed
    if not positions:
        return RowDependence()
    # What a primitive sums over the rows is its last operand.
    *terms, last = [given[position] for position in positions]
    return _join([*terms, _over_rows(last, summed, op)], op)


def _over_rows(flow: RowDependence, summed: bool, op: Unproven) -> RowDependence:
    return (
        RowDependence(power=flow.power + 1, pooled=True, cause=op)
        if summed and not flow.zero
        else flow
    )


def _variable_kept(equation: Any, given: list[RowDependence]) -> RowDependence | None:
    """Return the flow of a variable that is passed on or, like a counter, has a sum added to it."""
    name = equation.primitive.name
    is_cast = name == "convert_element_type"
    if name in ("stop_gradient", "copy") or (
        is_cast and equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
    ):
        return given[0]
    orders = {"add": [given, given[::-1]], "sub": [given]}.get(name, [])
    for state, term in orders:
        if state.variable is not None and term.variable is None and term.power == 1:
            return replace(term, pooled=True, variable=state.variable, values=None)
    return None


def _join(flows: Sequence[RowDependence], op: Unproven) -> RowDependence:
    """Return a flow that holds for each of these values, and so for their sum."""

    def join(first: RowDependence, second: RowDependence) -> RowDependence:
        if first.unproven or second.zero:
            return first
        if second.unproven or first.zero:
            return second
        if first.power != second.power:
            scaled = [flow.cause for flow in (first, second) if flow.power and not flow.pooled]
            return RowDependence(unproven=scaled[0] if scaled else op)
        if first.power and first.variable != second.variable:
            return RowDependence(unproven=op)
        return RowDependence(
            power=first.power,
            pooled=first.pooled or second.pooled,
            seeded=first.seeded and second.seeded,
            variable=first.variable if first.variable == second.variable else None,
            cause=first.cause or second.cause,
        )

    return replace(reduce(join, flows), values=None)


def _same_parameters(equations: Sequence[Any], names: Any) -> bool:
    first = equations[0].params
    pairs = ((first[name], other.params[name]) for other in equations[1:] for name in names)
    return all(own is other or repr(own) == repr(other) for own, other in pairs)


def _is_foldable(equations: Sequence[Any], given: list[RowDependence]) -> bool:
    """Return whether an op gives a small constant, as when Keras computes a mean's divisor."""
    first = equations[0]
    if first.primitive.name not in RULES or first.primitive.multiple_results:
        return False
    shapes = {equation.outvars[0].aval.shape for equation in equations}
    small = len(shapes) == 1 and math.prod(*shapes) <= _FOLDED_ELEMENTS
    return small and all(flow.values is not None for flow in given)


def _fold(equation: Any, given: list[RowDependence], trace: int) -> Any:
    with jax.ensure_compile_time_eval():
        operands = [flow.values[trace] for flow in given if flow.values]
        return equation.primitive.bind(*operands, **equation.params)
