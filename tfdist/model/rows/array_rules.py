"""Rules for ops that make arrays or move their elements about."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import Lane, OpSplits, TensorInfo
from tfdist.model.rows.rulebook import constant_axes, dimensions, labelled, rule
from tfdist.model.rows.sizes import MINUS_ONE, ONE, ZERO, Size, product
from tfdist.model.rows.values import is_never_one, slice_index


@rule("Transpose")
def _transpose(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    order = constant_axes(argument, x.rank)
    return None if order is None else labelled([x], [range(x.rank)], [order])


@rule("ExpandDims")
def _expand_dims(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    if not (axes := constant_axes(argument, x.rank + 1)):
        return None
    return _rearranged(x, [*range(axes[0]), None, *range(axes[0], x.rank)])


@rule("Squeeze")
def _squeeze(op: Op, x: TensorInfo) -> OpSplits | None:
    axes = squeezed_axes(op, x)
    return None if axes is None else _rearranged(x, [a for a in range(x.rank) if a not in axes])


def squeezed_axes(op: Op, x: TensorInfo) -> list[int] | None:
    if axes := op.attr("squeeze_dims"):
        return [axis % x.rank for axis in axes]
    if all(size == ONE or is_never_one(size) for size in x.shape):
        return [axis for axis, size in enumerate(x.shape) if size == ONE]
    return None


def _rearranged(x: TensorInfo, axes: Sequence[int | None]) -> OpSplits:
    """Return the flow of an op whose result has these axes of `x`. None is a new axis of size 1."""
    shape = [ONE if axis is None else x.shape[axis] for axis in axes]
    return labelled([x], [range(x.rank)], [axes])._replace(shapes=[shape])


@rule("Reshape")
def _reshape(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    if (entries := dimensions(argument)) is None:
        return None
    traced = op.outputs[0].shape or [None] * len(entries)
    shape = [
        entry if entry and entry.factor >= 0 else None if size is None else Size(size)
        for entry, size in zip(entries, traced, strict=True)
    ]
    if shape.count(None) == 1:
        shape[shape.index(None)] = product(x.shape).over(product(filter(None, shape)))
    if shape and shape[0] and x.rank and x.shape[0].batched:
        shape[0] = shape[0].as_batched()
    # Rows stay together if as many elements come before them, in row-major order, on both sides.
    lanes = []
    for target, size in enumerate(shape):
        if size is None:
            break
        before = product(filter(None, shape[:target]))
        for axis in range(x.rank):
            if scale := product(x.shape[:axis]).ratio(before):
                lanes.append(Lane({0: axis}, {0: target}, shapes={1: target}, scale=scale))
    return OpSplits(lanes, [shape])


@rule("Pack")
def _pack(op: Op, *given: TensorInfo) -> OpSplits:
    labels: list[int | None] = list(range(given[0].rank))
    axis = op.attr("axis") % (len(labels) + 1)
    flow = labelled(given, [labels] * len(given), [[*labels[:axis], None, *labels[axis:]]])
    return _with_size(flow, axis, Size(len(given)))


@rule("Unpack")
def _unpack(op: Op, x: TensorInfo) -> OpSplits:
    rest = [axis for axis in range(x.rank) if axis != op.attr("axis", 0) % x.rank]
    return labelled([x], [range(x.rank)], [rest] * len(op.outputs))


@rule("ConcatV2")
def _concat(op: Op, *given: TensorInfo) -> OpSplits | None:
    *parts, argument = given
    if not (axes := constant_axes(argument, parts[0].rank)):
        return None
    (axis,), labels = axes, _all_but(axes, parts[0])
    flow = labelled(parts, [labels] * len(parts), [labels])
    total: Size | None = ZERO
    for part in parts:
        total = total and total.plus(part.shape[axis])
    if len({part.shape[axis] for part in parts}) == 1:
        lane = Lane(dict.fromkeys(range(len(parts)), axis), {0: axis}, scale=Fraction(len(parts)))
        flow = flow._replace(lanes=[*flow.lanes, lane])
    return _with_size(flow, axis, total)


@rule("Split SplitV")
def _split(op: Op, *given: TensorInfo) -> OpSplits | None:
    index, argument = (1, given[0]) if op.type == "Split" else (0, given[2])
    x, count = given[index], len(op.outputs)
    if not (axes := constant_axes(argument, x.rank)):
        return None
    (axis,), labels = axes, _all_but(axes, x)
    flow = labelled(given, [()] * index + [labels], [labels] * count)
    if op.type == "SplitV":
        return flow
    lane = Lane({1: axis}, dict.fromkeys(range(count), axis), scale=Fraction(1, count))
    flow = flow._replace(lanes=[*flow.lanes, lane])
    return _with_size(flow, axis, x.shape[axis].over(Size(count)))


def _all_but(axes: Collection[int], x: TensorInfo) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(x.rank)]


def _with_size(flow: OpSplits, axis: int, size: Size | None) -> OpSplits:
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for shape in flow.shapes if shape]
    return flow._replace(shapes=shapes)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: Op, x: TensorInfo, margins: TensorInfo, *value: TensorInfo) -> OpSplits | None:
    if margins.value is None:
        return None
    labels = _all_but([a for a, pair in enumerate(margins.value) if list(pair) != [ZERO] * 2], x)
    flow = labelled([x], [labels], [labels])
    if op.type == "MirrorPadGrad":
        return flow
    shape = []
    for size, (before, after) in zip(x.shape, margins.value, strict=True):
        padded = before and size.plus(before)
        shape.append(padded and after and padded.plus(after))
    return flow._replace(shapes=[shape])


@rule("Slice")
def _slice(op: Op, x: TensorInfo, begin: TensorInfo, size: TensorInfo) -> OpSplits | None:
    starts, sizes = begin.sizes(), size.sizes()
    if starts is None or sizes is None:
        return None
    full = [a for a in range(x.rank) if starts[a] == ZERO and sizes[a] in (MINUS_ONE, x.shape[a])]
    shape = [
        x.shape[a] if a in full else n if n != MINUS_ONE else None for a, n in enumerate(sizes)
    ]
    lanes = [Lane({0: axis}, {0: axis}, shapes={2: axis}) for axis in full]
    for axis in range(x.rank):
        if share := _equal_part(x.shape[axis], starts[axis], sizes[axis]):
            lanes.append(Lane({0: axis}, {0: axis}, shapes={1: axis, 2: axis}, scale=share))
    return OpSplits(lanes, [shape])


def _equal_part(whole: Size | None, start: Size | None, size: Size | None) -> Fraction | None:
    """Return a slice's share of an axis, if it is one of its equal parts, as of joined batches."""
    if not (whole and start and size and size.factor > 0):
        return None
    parts, before = whole.over(size), start if start == ZERO else start.over(size)
    if not (parts and before) or parts.symbols or before.symbols:
        return None
    return Fraction(1, parts.factor) if 0 <= before.factor < parts.factor > 1 else None


@rule("StridedSlice")
def _strided_slice(op: Op, x: TensorInfo, *bounds: TensorInfo) -> OpSplits | None:
    kept = _kept_by_slice(op, x.shape, bounds)
    if kept is None:
        return None
    lanes = [
        Lane({0: each.axis}, {0: to}, shapes=each.bounds, scale=each.share)
        for to, each in enumerate(kept)
        if each.axis is not None
    ]
    return OpSplits(lanes, [[each.size for each in kept]])


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op, argument: TensorInfo, *given: TensorInfo) -> OpSplits | None:
    shape = dimensions(argument)
    kept = _kept_by_slice(op, shape, given[:3]) if shape else None
    lanes = [
        Lane({4: source}, {0: axis}, shapes={0: axis, **bounds}, scale=1 / share if share else None)
        for source, (_, axis, share, bounds) in enumerate(kept or ())
        if axis is not None
    ]
    return OpSplits(lanes, [shape])


class _Kept(NamedTuple):
    """One axis of a strided slice."""

    size: Size | None
    # The axis that it takes, either in full or one equal part of it.
    axis: int | None = None
    # Of such a part: its share, and its entry in the op's inputs for the beginning and the end.
    share: Fraction | None = None
    bounds: Mapping[int, int] = {}


def _kept_by_slice(op: Op, shape: Any, bounds: Sequence[TensorInfo]) -> list[_Kept] | None:
    found = [dimensions(fact) for fact in bounds]
    if None in found:
        return None
    unknown = Size.unknown()
    index = slice_index(op, *([entry or unknown for entry in each or ()] for each in found))
    spans = [slice(None, None, ONE)] * (len(shape) - sum(e not in (None, ...) for e in index))
    at = index.index(...) if ... in index else len(index)
    kept: list[_Kept] = []
    axes = iter(enumerate(shape))
    numbered = list(enumerate(index))
    for place, entry in [*numbered[:at], *((at, span) for span in spans), *numbered[at + 1 :]]:
        if entry is None:
            kept.append(_Kept(ONE))
            continue
        axis, size = next(axes)
        if not isinstance(entry, slice):
            continue
        start, stop, step = bounds_of = entry.start, entry.stop, entry.step
        part = size and (stop or size).plus((start or ZERO) * MINUS_ONE)
        if start in (None, ZERO) and stop in (None, size) and step == ONE:
            kept.append(_Kept(size, axis))
        elif step == ONE and (share := _equal_part(size, start or ZERO, part)):
            kept.append(_Kept(part, axis, share, {1: place, 2: place}))
        elif size and not any(each and each.symbols for each in (size, *bounds_of)):
            span = slice(*(each.factor if each else None for each in bounds_of))
            kept.append(_Kept(Size(len(range(size.factor)[span]), (), size.batched)))
        else:
            kept.append(_Kept(None))
    return kept


@rule("Fill StatelessRandomUniformV2")
def _from_shape(op: Op, argument: TensorInfo, *given: TensorInfo) -> OpSplits | None:
    if (shape := dimensions(argument)) is None:
        return None
    lanes = [Lane({}, {0: axis}, shapes={0: axis}) for axis in range(len(shape))]
    if op.type != "Fill":
        # Philox, which 3 asks for by default, makes four such values from each count.
        counts_up = given[-1].integers() in ([1], [3]) and op.outputs[0].dtype != tf.float64
        lanes = [replace(lane, scale=Fraction(1)) for lane in lanes[:counts_up]]
    return OpSplits(lanes, [shape])


@rule("""RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal
    StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessTruncatedNormalV2 StatelessRandomGammaV3""")
def _drawn_whole(op: Op, argument: TensorInfo, *given: TensorInfo) -> OpSplits:
    return OpSplits((), [dimensions(argument)])


@rule("Range")
def _range(op: Op, start: TensorInfo, limit: TensorInfo, step: TensorInfo) -> OpSplits:
    if start.sizes() == [ZERO] and step.sizes() == [ONE]:
        return OpSplits((), [limit.sizes()])
    bounds = [fact.integers() for fact in (start, limit, step)]
    known = [each[0] for each in bounds if each]
    return OpSplits((), [[Size(len(range(*known))) if len(known) == 3 else None]])


@rule("BroadcastTo")
def _broadcast_to(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    if (shape := dimensions(argument)) is None:
        return None
    lanes = []
    for axis, own in enumerate(range(x.rank - len(shape), x.rank)):
        size = x.shape[own] if own >= 0 else ONE
        if size == ONE:
            lanes.append(Lane({}, {0: axis}, shapes={1: axis}))
        elif size == shape[axis] or is_never_one(size):
            lanes.append(Lane({0: own}, {0: axis}, shapes={1: axis}))
            shape[axis] = size
    return OpSplits(lanes, [shape])


@rule("Tile")
def _tile(op: Op, x: TensorInfo, argument: TensorInfo) -> OpSplits | None:
    if (counts := dimensions(argument)) is None:
        return None
    lanes = []
    for axis, (size, count) in enumerate(zip(x.shape, counts, strict=True)):
        if count == ONE:
            lanes.append(Lane({0: axis}, {0: axis}))
        elif size == ONE:
            lanes.append(Lane({}, {0: axis}, shapes={1: axis}))
        elif count and count.constant:
            lanes.append(Lane({0: axis}, {0: axis}, scale=Fraction(count.factor)))
    return OpSplits(lanes, [[n and size * n for size, n in zip(x.shape, counts, strict=True)]])


@rule("GatherV2 ResourceGather")
def _gather(op: Op, table: TensorInfo, ids: TensorInfo, *argument: TensorInfo) -> OpSplits | None:
    batch = op.attr("batch_dims") + ids.rank * (op.attr("batch_dims") < 0)
    axes = constant_axes(argument[0], table.rank) if argument else [batch]
    if not axes:
        return None
    own = [*range(batch), *(("ids", axis) for axis in range(batch, ids.rank))]
    result = [*range(axes[0]), *own[batch:], *range(axes[0] + 1, table.rank)]
    return labelled([table, ids], [_all_but(axes, table), own], [result])


@rule("GatherNd")
def _gather_nd(op: Op, table: TensorInfo, ids: TensorInfo) -> OpSplits | None:
    if (depth := ids.shape[-1].constant) is None:
        return None
    own = [("ids", axis) for axis in range(ids.rank - 1)]
    result = [*own, *range(depth, table.rank)]
    return labelled([table, ids], [_all_but(range(depth), table), own], [result])


@rule("UnsortedSegmentSum")
def _segment_sum(op: Op, x: TensorInfo, ids: TensorInfo, count: TensorInfo) -> OpSplits:
    result = [None, *range(ids.rank, x.rank)]
    flow = labelled([x, ids], [range(x.rank), range(ids.rank)], [result], "Sum")
    return _with_size(flow, 0, (count.sizes() or [None])[0])


@rule("ScatterNd")
def _scatter_nd(op: Op, ids: TensorInfo, updates: TensorInfo, shape: TensorInfo) -> OpSplits:
    lanes = [Lane({0: axis, 1: axis}, {}, "Sum", linear=[1]) for axis in range(ids.rank - 1)]
    return OpSplits(lanes, [dimensions(shape)])
