"""Rules for the ops of losses, convolutions, images and recurrent layers."""

from __future__ import annotations

from fractions import Fraction

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import Lane, OpSplits, TensorInfo
from tfdist.model.rows.rulebook import dimensions, labelled, rule
from tfdist.model.rows.sizes import Size, product


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op, logits: TensorInfo, labels: TensorInfo) -> OpSplits:
    stretches = "rc" if labels.rank == 2 else ""
    return labelled([logits, labels], ["rc", "rc"[: labels.rank]], ["r", "rc"], None, stretches)


@rule("InTopKV2")
def _in_top_k(op: Op, scores: TensorInfo, labels: TensorInfo, k: TensorInfo) -> OpSplits:
    return labelled([scores, labels], ["rc", "r"], ["r"])


@rule("OneHot")
def _one_hot(op: Op, ids: TensorInfo, depth: TensorInfo, *values: TensorInfo) -> OpSplits:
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
        ResizeNearestNeighborGrad ResizeArea ScaleAndTranslate LRN""": ((0,), None),
        "ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad": ((0, 1), None),
        "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad LRNGrad": ((0, 1, 2), None),
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": ((2,), 0),
        "AvgPoolGrad AvgPool3DGrad": ((1,), 0),
    }.items()
    for name in names.split()
}


@rule(" ".join(_IMAGE_OPS))
def _each_image(op: Op, *given: TensorInfo) -> OpSplits | None:
    images, shape_argument = _IMAGE_OPS[op.type]
    first = given[images[0]]
    # These ops pool or stride over images too, if they are asked to.
    steps = [op.attr(name) for name in ("ksize", "ksizes", "strides")]
    if any(each and each[0] != 1 for each in steps):
        return None
    shape: list[Size | None] = [None] * first.rank
    shapes = {}
    if shape_argument is not None:
        shape, shapes = dimensions(given[shape_argument]) or [], {shape_argument: 0}
        if len(shape) != first.rank:
            return None
    lane = Lane(dict.fromkeys(images, 0), {0: 0}, shapes=shapes)
    return OpSplits([lane], [[first.shape[0], *shape[1:]]])


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(op: Op, x: TensorInfo, shape: TensorInfo, gradient: TensorInfo) -> OpSplits:
    return OpSplits([Lane({0: 0, 2: 0}, {}, "Sum", linear=[2])], [shape.sizes()])


@rule("ImageProjectiveTransformV3")
def _projective_transform(
    op: Op, images: TensorInfo, transforms: TensorInfo, *arguments: TensorInfo
) -> OpSplits:
    flow = labelled([images, transforms], ["r", "r"], [["r", None, None, None]], broadcasts="r")
    return flow._replace(lanes=[lane for lane in flow.lanes if 0 in lane.inputs])


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks_as_images(
    op: Op, x: TensorInfo, block: TensorInfo, margins: TensorInfo
) -> OpSplits | None:
    if not (sizes := block.integers()):
        return None
    count = product(map(Size, sizes))
    grows = op.type == "SpaceToBatchND"
    scale = Fraction(count.factor) ** (1 if grows else -1)
    images = x.shape[0] * count if grows else x.shape[0].over(count)
    return OpSplits([Lane({0: 0}, {0: 0}, scale=scale)], [[images, *[None] * (x.rank - 1)]])


@rule("CudnnRNNV3")
def _cudnn_rnn(op: Op, *given: TensorInfo) -> OpSplits:
    """Describe cuDNN's RNN, whose last two outputs are opaque and only for its backward op."""
    axis = state = int(op.attr("time_major"))
    cell = op.attr("rnn_mode") == b"lstm"
    inputs = {0: axis, 1: state, 4: 0} | ({2: state} if cell else {})
    lane = Lane(inputs, {0: axis, 1: state, 3: 0, 4: 0} | ({2: state} if cell else {}))
    return OpSplits([lane], [[*given[0].shape[:2], None], *[given[1].shape] * (1 + cell)])


@rule("CudnnRNNBackpropV3")
def _cudnn_rnn_gradient(op: Op, *given: TensorInfo) -> OpSplits:
    axis = state = int(op.attr("time_major"))
    cell = op.attr("rnn_mode") == b"lstm"
    inputs = {0: axis, 1: state, 4: 0, 5: axis, 6: state, 8: axis, 9: state, 11: 0, 12: 0}
    inputs |= dict.fromkeys([2, 7, 10] * cell, state)
    lane = Lane(inputs, {0: axis, 1: state, 2: state}, "Sum", linear=[8, 9, *[10] * cell])
    return OpSplits([lane], [fact.shape for fact in given[:4]])
