"""For each JAX primitive, where an axis of an operand goes in the result.

A rule takes the equation, an operand's position and one of its axes. It returns the result's axis
if the primitive treats the entries along that axis apart and keeps their order, `SUMMED` if it adds
them up, and None otherwise. The caller checks that the two axes are equally long.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

SUMMED = -1
Rule = Callable[[Any, int, int], int | None]

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy cos cosh digamma div
    eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le le_to lgamma
    log log1p logistic lt lt_to max min mul name ne neg nextafter not or pow real reduce_precision
    rem round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
"""


def _shape(equation: Any, operand: int = 0) -> tuple[int, ...]:
    return tuple(equation.invars[operand].aval.shape)


def _others(rank: int, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _listed(axes: Any) -> list[int]:
    return list(axes) if isinstance(axes, Iterable) else [axes]


def _along(parameter: str) -> Rule:
    """Return the rule of a primitive that keeps the rank and works along `parameter`'s axes."""

    def rule(equation: Any, operand: int, axis: int) -> int | None:
        worked = equation.params.get(parameter, len(_shape(equation)) - 1)
        return None if axis in _listed(worked) else axis

    return rule


def _removing(parameter: str, removed: int | None = None) -> Rule:
    """Return the rule of a primitive that removes the axes in `parameter`."""

    def rule(equation: Any, operand: int, axis: int) -> int | None:
        gone = _listed(equation.params[parameter])
        return removed if axis in gone else axis - sum(each < axis for each in gone)

    return rule


def _reshape(equation: Any, operand: int, axis: int) -> int | None:
    """Return the result's axis that has as many elements before it, so that rows stay in order."""
    shape, result = _shape(equation), equation.outvars[0].aval.shape
    order = list(equation.params["dimensions"] or range(len(shape)))
    before = math.prod(shape[each] for each in order[: order.index(axis)])
    return max((i for i in range(len(result)) if math.prod(result[:i]) == before), default=None)


def _pad(equation: Any, operand: int, axis: int) -> int | None:
    return None if any(equation.params["padding_config"][axis]) else axis


def _window(equation: Any, operand: int, axis: int) -> int | None:
    alone = equation.params["window_dimensions"][axis] == 1
    return axis if alone and not any(equation.params["padding"][axis]) else None


def _fft(equation: Any, operand: int, axis: int) -> int | None:
    return axis if axis < len(_shape(equation)) - len(equation.params["fft_lengths"]) else None


def _dot(equation: Any, operand: int, axis: int) -> int | None:
    contracted, batch = equation.params["dimension_numbers"]
    if axis in contracted[operand]:
        return SUMMED
    if axis in batch[operand]:
        return list(batch[operand]).index(axis)
    free = [_others(len(_shape(equation, i)), [*contracted[i], *batch[i]]) for i in (0, 1)]
    return len(batch[0]) + operand * len(free[0]) + free[operand].index(axis)


def _convolution(equation: Any, operand: int, axis: int) -> int | None:
    image, kernel, result = equation.params["dimension_numbers"]
    if operand == 0 and axis == image[0] and equation.params["batch_group_count"] == 1:
        return int(result[0])
    is_input_feature = axis == (image, kernel)[operand][1]  # the rows, in a kernel's gradient
    return SUMMED if is_input_feature and equation.params["feature_group_count"] == 1 else None


def _gather(equation: Any, operand: int, axis: int) -> int | None:
    numbers, rank = equation.params["dimension_numbers"], len(equation.outvars[0].aval.shape)
    if operand == 0 and axis in numbers.operand_batching_dims:
        paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return _gather(equation, 1, paired)
    if operand == 1:
        return dict(enumerate(_others(rank, numbers.offset_dims))).get(axis)
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    offsets = dict(zip(_others(len(_shape(equation)), dropped), numbers.offset_dims, strict=True))
    return None if axis in numbers.start_index_map else offsets.get(axis)


def _scatter(equation: Any, operand: int, axis: int) -> int | None:
    numbers = equation.params["dimension_numbers"]
    if operand == 0:
        return None if axis in numbers.scatter_dims_to_operand_dims else axis
    if operand == 2 and axis in numbers.update_window_dims:
        dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
        windows = _others(len(_shape(equation)), dropped)
        return _scatter(equation, 0, windows[numbers.update_window_dims.index(axis)])
    if operand == 2:
        axis = _others(len(_shape(equation, 2)), numbers.update_window_dims).index(axis)
    if axis in numbers.scatter_indices_batching_dims:
        return int(numbers.operand_batching_dims[numbers.scatter_indices_batching_dims.index(axis)])
    return SUMMED if equation.primitive.name == "scatter-add" else None


_RULES: dict[str, Rule] = {
    # A slice or a tiling that touches an axis changes its length.
    f"{_ELEMENTWISE} slice dynamic_slice dynamic_update_slice tile": lambda _, __, axis: axis,
    "broadcast_in_dim": lambda equation, _, axis: equation.params["broadcast_dimensions"][axis],
    "transpose": lambda equation, _, axis: equation.params["permutation"].index(axis),
    "stack": lambda equation, _, axis: axis + (equation.params["axis"] <= axis),
    "reshape": _reshape,
    "squeeze": _removing("dimensions"),
    "unstack": _removing("axis"),
    "reduce_sum": _removing("axes", SUMMED),
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod": _removing("axes"),
    "cumlogsumexp cummax cummin cumprod cumsum split top_k": _along("axis"),
    "concatenate sort": _along("dimension"),
    "rev": _along("dimensions"),
    "pad": _pad,
    "reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add": _window,
    "fft": _fft,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "scatter scatter-add scatter-max scatter-min scatter-mul": _scatter,
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}


def makes_rows(equation: Any, axis: int) -> bool:
    """Return whether the result may have rows along `axis` when no operand has any."""
    name = equation.primitive.name
    if name == "iota":
        return bool(equation.params["dimension"] != axis)
    if name == "tile":
        return _shape(equation)[axis] == 1
    return name in ("broadcast_in_dim", "random_bits")


def written_operand(equation: Any) -> int | None:
    """Return the position of the operand that is written into part of another, or None.

    If that operand has no rows, the write would treat one row differently from the rest.
    """
    name = equation.primitive.name
    return 2 if name.startswith("scatter") else 1 if name == "dynamic_update_slice" else None
