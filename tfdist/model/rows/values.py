"""The values of small integer tensors, from which a graph computes its shapes and axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import TensorInfo, size_array
from tfdist.model.rows.sizes import ANY_ROWS, MINUS_ONE, ONE, ZERO, Size, product

_MOST_ENTRIES = 32
_TRACKED = (tf.int32, tf.int64, tf.bool)

# On constants, by the op's type.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": operator.add,
    "Equal": operator.eq,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "Maximum": max,
    "Minimum": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


def values_of(op: Op, given: Sequence[TensorInfo], made: Sequence[TensorInfo]) -> Sequence[Any]:
    """Return an array of sizes for each output, or nothing. `made` has the outputs' shapes."""
    if not op.outputs or op.outputs[0].dtype not in _TRACKED:
        return ()
    if op.type in ("Shape", "ShapeN", "Size", "Rank"):
        return [None if fact.shape is None else _measure(op.type, fact.shape) for fact in given]
    shape = made[0].shape
    if op.type != "ListDiff" and (shape is None or made[0].elements > _MOST_ENTRIES):
        return ()
    if op.type == "Const":
        return [_constants(tf.make_ndarray(op.attr("value")))]
    if any(tensor.dtype not in _TRACKED for tensor in op.inputs):
        return ()
    arrays = list(map(_entries, given))
    if any(array is None for array in arrays):
        return ()
    if op.type in _ARITHMETIC:
        return [_each(lambda a, b: _calculate(op.type, a, b), *arrays)]
    if op.type == "BroadcastArgs":
        return [size_array(broadcast_shapes([list(each) for each in arrays]))]
    return _rearranged(op, arrays, [fact.integers() for fact in given], shape)


def broadcast_shapes(shapes: Sequence[Sequence[Size | None]]) -> list[Size | None]:
    rank = max(map(len, shapes))
    columns = zip(*([*[ONE] * (rank - len(shape)), *shape] for shape in shapes), strict=True)
    return [broadcast_size(column) for column in columns]


def broadcast_size(sizes: Sequence[Size | None]) -> Size | None:
    """Return the size that these broadcast to, or None if that depends on which of them are 1."""
    others = [size for size in sizes if size != ONE]
    sure = [size for size in others if size and is_never_one(size)]
    if sure:
        return max(sure, key=lambda size: (not size.symbols, size.batched))
    return next(iter(others), ONE) if len(set(others)) < 2 else None


def is_never_one(size: Size) -> bool:
    return size.factor != 1 or size.over(ANY_ROWS) is not None


def summed_axes(own: list[Any], other: list[Any]) -> tuple[frozenset[int], frozenset[int]]:
    """Return the axes along which a shape is surely broadcast against another, and may be."""
    rank = max(len(own), len(other))
    own, other = ([ONE] * (rank - len(shape)) + shape for shape in (own, other))
    sure, maybe = set(), set()
    for axis, (size, against) in enumerate(zip(own, other, strict=True)):
        if size == ONE and against != ONE:
            sure.add(axis)
        elif against != ONE and not (size and (size == against or is_never_one(size))):
            maybe.add(axis)
    return frozenset(sure), frozenset(maybe)


def _measure(kind: str, shape: Sequence[Size]) -> np.ndarray:
    if kind.startswith("Shape"):
        return size_array(shape)
    return size_array([product(shape) if kind == "Size" else Size(len(shape))]).reshape(())


def _constants(array: Any) -> np.ndarray:
    return size_array([Size(int(each)) for each in np.ravel(array)]).reshape(np.shape(array))


def _entries(fact: TensorInfo) -> Any:
    if fact.value is not None or fact.shape is None or fact.elements > _MOST_ENTRIES:
        return fact.value
    shape = [size.constant for size in fact.shape]
    return None if None in shape else np.full(shape, None, object)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return size_array([function(*entries) for entries in together]).reshape(together.shape)


def _calculate(kind: str, a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None or (kind.startswith("Floor") and b == ZERO):
        return None
    if kind == "Mul":
        return a * b
    if kind in ("AddV2", "Sub"):
        return a.plus(b * MINUS_ONE if kind == "Sub" else b)
    if not (a.symbols or b.symbols):
        return Size(int(_ARITHMETIC[kind](a.factor, b.factor)))
    return a.over(b) if kind == "FloorDiv" else None


def _rearranged(op: Op, arrays: list[Any], integers: list[Any], shape: Any) -> Sequence[Any]:
    """Evaluate the ops that move entries about, given the constants that tell them how."""
    match op.type, *integers:
        case "Cast", _ if op.outputs[0].dtype != tf.bool:
            return arrays
        case "Reshape" | "Squeeze" | "ExpandDims", *_ if not any(s.symbols for s in shape):
            return [np.reshape(arrays[0], [size.factor for size in shape])]
        case "Pack", *_:
            return [np.stack(arrays, op.attr("axis"))]
        case "Unpack", _:
            return [np.asarray(each) for each in np.moveaxis(arrays[0], op.attr("axis", 0), 0)]
        case "ConcatV2", *_, [axis]:
            return [np.concatenate(arrays[:-1], axis)]
        case "Transpose", _, [*order]:
            return [np.transpose(arrays[0], order)]
        case "Fill", [*sizes], _:
            return [np.full(sizes, arrays[1].item(), object)]
        case "SelectV2", [*_], _, _:
            return [_each(lambda condition, a, b: a if condition.factor else b, *arrays)]
        case "Prod", _, [*axes] if axes and shape == () and None not in list(arrays[0].flat):
            return [size_array([product(arrays[0].flat)]).reshape(())]
        case "GatherV2", _, [*indices], [0] if not op.attr("batch_dims"):
            if all(0 <= index < len(arrays[0]) for index in indices):
                return [arrays[0][indices].reshape(arrays[1].shape + arrays[0].shape[1:])]
        case "Slice", _, [*starts], [*sizes]:
            pairs = zip(starts, sizes, strict=True)
            return [arrays[0][tuple(slice(s, None if n < 0 else s + n) for s, n in pairs)]]
        case "StridedSlice", _, [*begin], [*end], [*strides]:
            return [np.asarray(arrays[0][tuple(slice_index(op, begin, end, strides))], object)]
        case "Range", [start], [limit], [step]:
            return [_constants(np.arange(start, limit, step))]
        case "InvertPermutation", [*order]:
            return [_constants(np.argsort(order))]
        case "ListDiff", [*items], [*dropped]:
            kept = [index for index, item in enumerate(items) if item not in dropped]
            return [_constants([items[index] for index in kept]), _constants(kept)]
        case "ConcatOffset", [axis], *_:
            return _concat_offsets(axis, arrays[1:])
        case "DynamicStitch", *_ if None not in integers[: len(arrays) // 2] and len(shape) == 1:
            positions = [index for each in integers[: len(arrays) // 2] for index in each]
            entries = [entry for each in arrays[len(arrays) // 2 :] for entry in each.flat]
            placed = dict(zip(positions, entries, strict=True))
            return [size_array([placed.get(index) for index in range(max(placed, default=-1) + 1)])]
    return ()


def slice_index(op: Op, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Return a StridedSlice's arguments as they are written in Python."""
    names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    masks = [op.attr(f"{name}_mask") for name in names]
    index: list[Any] = []
    for bit, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        dots, new, shrunk, from_start, to_end = (mask >> bit & 1 for mask in masks)
        span = slice(None if from_start else start, None if to_end else stop, step)
        index.append(... if dots else None if new else start if shrunk else span)
    return index


def _concat_offsets(axis: int, shapes: Sequence[np.ndarray]) -> list[np.ndarray]:
    offsets: list[np.ndarray] = []
    reached: Size | None = ZERO
    for shape in shapes:
        offsets.append(size_array([ZERO] * len(shape)))
        offsets[-1][axis] = reached
        reached = _calculate("AddV2", reached, shape[axis])
    return offsets
