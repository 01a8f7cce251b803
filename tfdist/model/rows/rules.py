"""For each type of op, the axes along which it can be cut, and the shapes of its results.

An op that has no rule here, or whose rule has no lane for the rows, runs on the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import tensorflow as tf

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import Fact, Flow, Lane
from tfdist.model.rows.sizes import MINUS_ONE, ONE, ZERO, Size, product
from tfdist.model.rows.values import broadcast_size, is_never_one, slice_index

# Takes the op and what is known of its inputs, all of which have a known rank.
Rule = Callable[..., Flow | None]
RULES: dict[str, Rule] = {}

Labels = Sequence[Hashable | None]


def rule(types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def labelled(
    given: Sequence[Fact],
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    reduction: str | None = None,
    broadcasts: Collection[Hashable] = (),
    mixed: Collection[Hashable] = (),
) -> Flow:
    """Describe an op as einsum does: axes with one label are one lane, and None is no lane.

    `broadcasts` are the labels on which a size of 1 stretches. `mixed` ones give only sizes.
    """
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for index, labels in enumerate(inputs):
        for axis, label in enumerate(labels):
            if label is not None:
                places.setdefault(label, []).append((index, axis))
    lanes, sizes = [], {}
    for label, found in places.items():
        each = [given[index].shape[axis] for index, axis in found]
        sure = label not in mixed and len(dict(found)) == len(found)
        if label in broadcasts:
            sizes[label] = broadcast_size(each)
            found = [place for place, size in zip(found, each, strict=True) if size != ONE]
            stretched = [size for size in each if size != ONE]
            sure = sure and (len(set(stretched)) == 1 or all(map(is_never_one, stretched)))
        else:
            sizes[label] = max(each, key=lambda size: (size.batched, not size.symbols))
        made = {i: list(labels).index(label) for i, labels in enumerate(outputs) if label in labels}
        repeated = any(list(labels).count(label) > 1 for labels in outputs)
        if sure and found and not repeated and (len(made) == len(outputs) or reduction):
            lanes.append(Lane(dict(found), made, reduction, linear=[found[0][0]]))
    return Flow(lanes, [[sizes.get(label) for label in labels] for labels in outputs])


def _from_end(fact: Fact, skipped: int = 0) -> list[Hashable]:
    return list(range(skipped - fact.rank, 0))


def _axes(argument: Fact, rank: int) -> list[int] | None:
    axes = argument.integers()
    return None if axes is None else [axis % max(rank, 1) for axis in axes]


def _dimensions(argument: Fact) -> list[Size | None] | None:
    """Return the entries of a shape argument, where at least their number is known."""
    count = argument.shape[0].constant if argument.rank == 1 else None
    return argument.sizes() or (None if count is None else [None] * count)


@rule("""Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
    BitwiseXor Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Igamma Igammac Imag Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual
    Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg
    NotEqual OnesLike Polygamma Pow PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu
    Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike
    Bucketize FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient MicroBatchSum
    CheckNumerics CheckNumericsV2""")
def _elementwise(op: Op, *given: Fact) -> Flow:
    result = max(map(_from_end, given), key=len)
    return labelled(given, list(map(_from_end, given)), [result], broadcasts=result)


@rule("Bitcast")
def _bitcast(op: Op, x: Fact) -> Flow | None:
    return _elementwise(op, x) if op.inputs[0].dtype.size == op.outputs[0].dtype.size else None


@rule("LookupTableFindV2")
def _lookup(op: Op, table: Fact, keys: Fact, default: Fact) -> Flow | None:
    return None if default.rank else Flow((), [keys.shape])


@rule("Select")
def _select(op: Op, *given: Fact) -> Flow:
    return labelled(given, [range(fact.rank) for fact in given], [range(given[1].rank)])


@rule("BiasAdd")
def _bias_add(op: Op, x: Fact, bias: Fact) -> Flow:
    channel = 1 if op.attr("data_format") == b"NCHW" else x.rank - 1
    return labelled([x, bias], [range(x.rank), [channel]], [range(x.rank)])


@rule("BiasAddGrad")
def _bias_gradient(op: Op, x: Fact) -> Flow:
    channel = 1 if op.attr("data_format") == b"NCHW" else x.rank - 1
    return labelled([x], [range(x.rank)], [[channel]], "Sum")


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(op: Op, a: Fact, b: Fact) -> Flow:
    left = "ki" if op.attr("transpose_a") or op.attr("adj_x") else "ik"
    right = "jk" if op.attr("transpose_b") or op.attr("adj_y") else "kj"
    batch = max(_from_end(a, 2), _from_end(b, 2), key=len)
    inputs = [[*_from_end(a, 2), *left], [*_from_end(b, 2), *right]]
    return labelled([a, b], inputs, [[*batch, "i", "j"]], "Sum", batch)


@rule("Einsum")
def _einsum(op: Op, *given: Fact) -> Flow:
    def labels(term: str, unnamed: Sequence[Hashable]) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(unnamed if dots else ()), *after]

    terms, result = op.attr("equation").decode().replace(" ", "").split("->")
    pairs = list(zip(terms.split(","), given, strict=True))
    unnamed = [_from_end(fact, len(term.replace("...", ""))) for term, fact in pairs]
    inputs = [labels(term, each) for (term, _), each in zip(pairs, unnamed, strict=True)]
    batch = max(unnamed, key=len)
    return labelled(given, inputs, [labels(result, batch)], "Sum", batch)


@rule("Sum Mean Max Min Any All Prod ArgMax ArgMin Moments")
def _reduction(op: Op, x: Fact, argument: Fact) -> Flow | None:
    keeps = op.attr("keep_dims", False)
    axes, maybe = _axes(argument, x.rank), frozenset[int]()
    if axes is None and argument.axes and keeps:
        axes, maybe = list(argument.axes[0]), argument.axes[1]
    if axes is None:
        return None
    labels = [None if axis in maybe else axis for axis in range(x.rank)]
    result = [None if a in axes else a for a in labels if keeps or a not in axes]
    joined_by = {"Mean": "Sum" if op.inputs[0].dtype.is_floating else None}.get(op.type, op.type)
    if op.type in ("Prod", "ArgMax", "ArgMin"):
        joined_by = None
    stacked = [None] * (op.type == "Moments")
    flow = labelled([x], [labels], [stacked + result], joined_by)
    shape = [ONE if a in axes else None if a in maybe else x.shape[a] for a in range(x.rank)]
    return flow._replace(shapes=[[Size(2)] * len(stacked) + shape]) if keeps else flow


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(op: Op, x: Fact, *arguments: Fact) -> Flow:
    axes = _axes(arguments[-1], x.rank)
    everything = range(x.rank)
    return labelled([x], [everything], [everything], mixed=everything if axes is None else axes)


@rule("ReverseSequence")
def _reverse_sequence(op: Op, x: Fact, lengths: Fact) -> Flow:
    inputs = [range(x.rank), [op.attr("batch_dim")]]
    return labelled([x, lengths], inputs, [range(x.rank)], mixed=[op.attr("seq_dim")])


@rule("Softmax LogSoftmax RGBToHSV HSVToRGB")
def _along_last_axis(op: Op, x: Fact) -> Flow:
    return labelled([x], [range(x.rank)], [range(x.rank)], mixed=[x.rank - 1])


@rule("TopKV2 RFFT IRFFT FFT IFFT")
def _resizing_last_axis(op: Op, x: Fact, *arguments: Fact) -> Flow:
    labels = [*range(x.rank - 1), None]
    flow = labelled([x], [labels], [labels] * len(op.outputs))
    count = arguments[0].sizes() if op.type == "TopKV2" else None
    return flow._replace(shapes=[[*x.shape[:-1], *count]] * 2) if count else flow


@rule("MatrixBandPart Cholesky MatrixInverse")
def _each_matrix(op: Op, x: Fact, *arguments: Fact) -> Flow:
    return labelled([x], [range(x.rank)], [range(x.rank)], mixed=[x.rank - 2, x.rank - 1])


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op, logits: Fact, labels: Fact) -> Flow:
    stretches = "rc" if labels.rank == 2 else ""
    return labelled([logits, labels], ["rc", "rc"[: labels.rank]], ["r", "rc"], None, stretches)


@rule("InTopKV2")
def _in_top_k(op: Op, scores: Fact, labels: Fact, k: Fact) -> Flow:
    return labelled([scores, labels], ["rc", "r"], ["r"])


@rule("OneHot")
def _one_hot(op: Op, ids: Fact, depth: Fact, *values: Fact) -> Flow:
    labels: list[int | None] = list(range(ids.rank))
    labels.insert(op.attr("axis") % (ids.rank + 1), None)
    count = (depth.sizes() or [None])[0]
    shape = [count if axis is None else ids.shape[axis] for axis in labels]
    return labelled([ids], [range(ids.rank)], [labels])._replace(shapes=[shape])


# For ops on images: the inputs that hold one entry for each image, and one that is their shape.
_IMAGE_OPS: dict[str, tuple[tuple[int, ...], int | None]] = {
    name: entry
    for names, entry in {
        """Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D DepthToSpace
        SpaceToDepth ExtractImagePatches ResizeBilinear ResizeBicubic ResizeNearestNeighbor
        ResizeNearestNeighborGrad LRN""": ((0,), None),
        "ResizeBilinearGrad ResizeBicubicGrad": ((0, 1), None),
        "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad LRNGrad": ((0, 1, 2), None),
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": ((2,), 0),
        "AvgPoolGrad AvgPool3DGrad": ((1,), 0),
    }.items()
    for name in names.split()
}


@rule(" ".join(_IMAGE_OPS))
def _each_image(op: Op, *given: Fact) -> Flow | None:
    images, shape_argument = _IMAGE_OPS[op.type]
    first = given[images[0]]
    # These ops pool or stride over images too, if they are asked to.
    steps = [op.attr(name) for name in ("ksize", "ksizes", "strides")]
    if any(each and each[0] != 1 for each in steps):
        return None
    shape: list[Size | None] = [None] * first.rank
    shapes = {}
    if shape_argument is not None:
        shape, shapes = _dimensions(given[shape_argument]) or [], {shape_argument: 0}
        if len(shape) != first.rank:
            return None
    lane = Lane(dict.fromkeys(images, 0), {0: 0}, shapes=shapes)
    return Flow([lane], [[first.shape[0], *shape[1:]]])


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(op: Op, x: Fact, shape: Fact, gradient: Fact) -> Flow:
    return Flow([Lane({0: 0, 2: 0}, {}, "Sum", linear=[2])], [shape.sizes()])


@rule("ImageProjectiveTransformV3")
def _projective_transform(op: Op, images: Fact, transforms: Fact, *arguments: Fact) -> Flow:
    flow = labelled([images, transforms], ["r", "r"], [["r", None, None, None]], broadcasts="r")
    return flow._replace(lanes=[lane for lane in flow.lanes if 0 in lane.inputs])


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks_as_images(op: Op, x: Fact, block: Fact, margins: Fact) -> Flow | None:
    if not (sizes := block.integers()):
        return None
    count = product(map(Size, sizes))
    grows = op.type == "SpaceToBatchND"
    scale = Fraction(count.factor) ** (1 if grows else -1)
    images = x.shape[0] * count if grows else x.shape[0].over(count)
    return Flow([Lane({0: 0}, {0: 0}, scale=scale)], [[images, *[None] * (x.rank - 1)]])


@rule("CudnnRNNV3")
def _cudnn_rnn(op: Op, *given: Fact) -> Flow:
    """The last two outputs are cuDNN's own notes, which only its backward op reads."""
    axis = state = int(op.attr("time_major"))
    cell = op.attr("rnn_mode") == b"lstm"
    inputs = {0: axis, 1: state, 4: 0} | ({2: state} if cell else {})
    lane = Lane(inputs, {0: axis, 1: state, 3: 0, 4: 0} | ({2: state} if cell else {}))
    return Flow([lane], [[*given[0].shape[:2], None], given[1].shape])


@rule("CudnnRNNBackpropV3")
def _cudnn_rnn_gradient(op: Op, *given: Fact) -> Flow:
    axis = state = int(op.attr("time_major"))
    cell = op.attr("rnn_mode") == b"lstm"
    inputs = {0: axis, 1: state, 4: 0, 5: axis, 6: state, 8: axis, 9: state, 11: 0, 12: 0}
    inputs |= dict.fromkeys([2, 7, 10] * cell, state)
    lane = Lane(inputs, {0: axis, 1: state, 2: state}, "Sum", linear=[8, 9, *[10] * cell])
    return Flow([lane], [fact.shape for fact in given[:4]])


@rule("Transpose")
def _transpose(op: Op, x: Fact, argument: Fact) -> Flow | None:
    order = _axes(argument, x.rank)
    return None if order is None else labelled([x], [range(x.rank)], [order])


@rule("ExpandDims")
def _expand_dims(op: Op, x: Fact, argument: Fact) -> Flow | None:
    if not (axes := _axes(argument, x.rank + 1)):
        return None
    return _rearranged(x, [*range(axes[0]), None, *range(axes[0], x.rank)])


@rule("Squeeze")
def _squeeze(op: Op, x: Fact) -> Flow | None:
    axes = squeezed_axes(op, x)
    return None if axes is None else _rearranged(x, [a for a in range(x.rank) if a not in axes])


def squeezed_axes(op: Op, x: Fact) -> list[int] | None:
    if axes := op.attr("squeeze_dims"):
        return [axis % x.rank for axis in axes]
    if all(size == ONE or is_never_one(size) for size in x.shape):
        return [axis for axis, size in enumerate(x.shape) if size == ONE]
    return None


def _rearranged(x: Fact, axes: Sequence[int | None]) -> Flow:
    """None is a new axis of size 1."""
    shape = [ONE if axis is None else x.shape[axis] for axis in axes]
    return labelled([x], [range(x.rank)], [axes])._replace(shapes=[shape])


@rule("Reshape")
def _reshape(op: Op, x: Fact, argument: Fact) -> Flow | None:
    if (entries := _dimensions(argument)) is None:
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
    return Flow(lanes, [shape])


@rule("Pack")
def _pack(op: Op, *given: Fact) -> Flow:
    labels: list[int | None] = list(range(given[0].rank))
    axis = op.attr("axis") % (len(labels) + 1)
    flow = labelled(given, [labels] * len(given), [[*labels[:axis], None, *labels[axis:]]])
    return _with_size(flow, axis, Size(len(given)))


@rule("Unpack")
def _unpack(op: Op, x: Fact) -> Flow:
    rest = [axis for axis in range(x.rank) if axis != op.attr("axis", 0) % x.rank]
    return labelled([x], [range(x.rank)], [rest] * len(op.outputs))


@rule("ConcatV2")
def _concat(op: Op, *given: Fact) -> Flow | None:
    *parts, argument = given
    if not (axes := _axes(argument, parts[0].rank)):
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
def _split(op: Op, *given: Fact) -> Flow | None:
    index, argument = (1, given[0]) if op.type == "Split" else (0, given[2])
    x, count = given[index], len(op.outputs)
    if not (axes := _axes(argument, x.rank)):
        return None
    (axis,), labels = axes, _all_but(axes, x)
    flow = labelled(given, [()] * index + [labels], [labels] * count)
    if op.type == "SplitV":
        return flow
    lane = Lane({1: axis}, dict.fromkeys(range(count), axis), scale=Fraction(1, count))
    flow = flow._replace(lanes=[*flow.lanes, lane])
    return _with_size(flow, axis, x.shape[axis].over(Size(count)))


def _all_but(axes: Collection[int], x: Fact) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(x.rank)]


def _with_size(flow: Flow, axis: int, size: Size | None) -> Flow:
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for shape in flow.shapes if shape]
    return flow._replace(shapes=shapes)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: Op, x: Fact, margins: Fact, *value: Fact) -> Flow | None:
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
def _slice(op: Op, x: Fact, begin: Fact, size: Fact) -> Flow | None:
    starts, sizes = begin.sizes(), size.sizes()
    if starts is None or sizes is None:
        return None
    full = [a for a in range(x.rank) if starts[a] == ZERO and sizes[a] in (MINUS_ONE, x.shape[a])]
    shape = [
        x.shape[a] if a in full else n if n != MINUS_ONE else None for a, n in enumerate(sizes)
    ]
    return Flow([Lane({0: axis}, {0: axis}, shapes={2: axis}) for axis in full], [shape])


@rule("StridedSlice")
def _strided_slice(op: Op, x: Fact, *bounds: Fact) -> Flow | None:
    kept = _kept_by_slice(op, x.shape, bounds)
    if kept is None:
        return None
    lanes = [Lane({0: axis}, {0: to}) for to, (axis, _) in enumerate(kept) if axis is not None]
    return Flow(lanes, [[size for _, size in kept]])


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op, argument: Fact, *given: Fact) -> Flow | None:
    shape = _dimensions(argument)
    kept = shape and _kept_by_slice(op, shape, given[:3])
    lanes = [
        Lane({4: source}, {0: axis}, shapes={0: axis})
        for source, (axis, _) in enumerate(kept or ())
        if axis is not None
    ]
    return Flow(lanes, [shape])


def _kept_by_slice(op: Op, shape: Any, bounds: Sequence[Fact]) -> list[tuple[Any, Any]] | None:
    """For each axis of a slice: the axis that it takes in full, if any, and its size if known."""
    found = [_dimensions(fact) for fact in bounds]
    if None in found:
        return None
    unknown = Size.unknown()
    index = slice_index(op, *([entry or unknown for entry in each or ()] for each in found))
    spans = [slice(None, None, ONE)] * (len(shape) - sum(e not in (None, ...) for e in index))
    at = index.index(...) if ... in index else len(index)
    kept: list[tuple[Any, Any]] = []
    axes = iter(enumerate(shape))
    for entry in [*index[:at], *spans, *index[at + 1 :]]:
        if entry is None:
            kept.append((None, ONE))
            continue
        axis, size = next(axes)
        if not isinstance(entry, slice):
            continue
        start, stop, step = bounds_of = entry.start, entry.stop, entry.step
        if start in (None, ZERO) and stop in (None, size) and step == ONE:
            kept.append((axis, size))
        elif size and not any(each and each.symbols for each in (size, *bounds_of)):
            span = slice(*(each and each.factor for each in bounds_of))
            kept.append((None, Size(len(range(size.factor)[span]), (), size.batched)))
        else:
            kept.append((None, None))
    return kept


@rule("Fill StatelessRandomUniformV2 StatelessRandomNormalV2")
def _from_shape(op: Op, argument: Fact, *given: Fact) -> Flow | None:
    if (shape := _dimensions(argument)) is None:
        return None
    lanes = [Lane({}, {0: axis}, shapes={0: axis}) for axis in range(len(shape))]
    if op.type != "Fill":
        # Philox, which 3 asks for by default, makes four such values from each count.
        counts_up = given[-1].integers() in ([1], [3]) and op.outputs[0].dtype != tf.float64
        lanes = [replace(lane, scale=Fraction(1)) for lane in lanes[:counts_up]]
    return Flow(lanes, [shape])


@rule("""RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal
    StatelessRandomUniformIntV2 StatelessTruncatedNormalV2 StatelessRandomGammaV3""")
def _drawn_whole(op: Op, argument: Fact, *given: Fact) -> Flow:
    return Flow((), [_dimensions(argument)])


@rule("Range")
def _range(op: Op, start: Fact, limit: Fact, step: Fact) -> Flow:
    if start.sizes() == [ZERO] and step.sizes() == [ONE]:
        return Flow((), [limit.sizes()])
    bounds = [fact.integers() for fact in (start, limit, step)]
    known = [each[0] for each in bounds if each]
    return Flow((), [[Size(len(range(*known))) if len(known) == 3 else None]])


@rule("BroadcastTo")
def _broadcast_to(op: Op, x: Fact, argument: Fact) -> Flow | None:
    if (shape := _dimensions(argument)) is None:
        return None
    lanes = []
    for axis, own in enumerate(range(x.rank - len(shape), x.rank)):
        size = x.shape[own] if own >= 0 else ONE
        if size == ONE:
            lanes.append(Lane({}, {0: axis}, shapes={1: axis}))
        elif size == shape[axis] or is_never_one(size):
            lanes.append(Lane({0: own}, {0: axis}, shapes={1: axis}))
            shape[axis] = size
    return Flow(lanes, [shape])


@rule("Tile")
def _tile(op: Op, x: Fact, argument: Fact) -> Flow | None:
    if (counts := _dimensions(argument)) is None:
        return None
    lanes = []
    for axis, (size, count) in enumerate(zip(x.shape, counts, strict=True)):
        if count == ONE:
            lanes.append(Lane({0: axis}, {0: axis}))
        elif size == ONE:
            lanes.append(Lane({}, {0: axis}, shapes={1: axis}))
        elif count and count.constant:
            lanes.append(Lane({0: axis}, {0: axis}, scale=Fraction(count.factor)))
    return Flow(lanes, [[n and size * n for size, n in zip(x.shape, counts, strict=True)]])


@rule("GatherV2 ResourceGather")
def _gather(op: Op, table: Fact, ids: Fact, *argument: Fact) -> Flow | None:
    batch = op.attr("batch_dims") % (ids.rank + 1) if op.attr("batch_dims") >= 0 else None
    axes = _axes(argument[0], table.rank) if argument else [batch]
    if not axes or batch is None:
        return None
    own = [*range(batch), *(("ids", axis) for axis in range(batch, ids.rank))]
    result = [*range(axes[0]), *own[batch:], *range(axes[0] + 1, table.rank)]
    return labelled([table, ids], [_all_but(axes, table), own], [result])


@rule("GatherNd")
def _gather_nd(op: Op, table: Fact, ids: Fact) -> Flow | None:
    if (depth := ids.shape[-1].constant) is None:
        return None
    own = [("ids", axis) for axis in range(ids.rank - 1)]
    inputs = [_all_but(range(depth), table), own]
    return labelled([table, ids], inputs, [[*own, *range(depth, table.rank)]])


@rule("UnsortedSegmentSum")
def _segment_sum(op: Op, x: Fact, ids: Fact, count: Fact) -> Flow:
    result = [None, *range(ids.rank, x.rank)]
    flow = labelled([x, ids], [range(x.rank), range(ids.rank)], [result], "Sum")
    return _with_size(flow, 0, (count.sizes() or [None])[0])


@rule("ScatterNd")
def _scatter_nd(op: Op, ids: Fact, updates: Fact, shape: Fact) -> Flow:
    lanes = [Lane({0: axis, 1: axis}, {}, "Sum", linear=[1]) for axis in range(ids.rank - 1)]
    return Flow(lanes, [_dimensions(shape)])
