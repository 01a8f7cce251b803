"""Groups of ops that the proof treats as one, and marks that a trace can leave for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist.model.rows.graph import Graph, Op, Tensor

_MICRO_BATCH_SUM = "tfdist: a sum over each micro-batch"
_NEEDED = "tfdist: needed whole"


@tf.custom_gradient
def micro_batch_sum(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """Give each row the sum over its own micro-batch. An unsplit batch is one micro-batch."""

    def marked(value: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.PreventGradient(input=_sum_in_each_row(value), message=_MICRO_BATCH_SUM)

    return marked(x), micro_batch_sum


def needed_whole(x: tf.Tensor) -> tf.Tensor:
    """Have every replica compute all of a tensor, even one that makes no use of it."""
    return tf.raw_ops.PreventGradient(input=x, message=_NEEDED)


def fuse(graph: Graph) -> None:
    """Rewrite the graph, and the bodies of its loops and branches, in place."""
    instead: dict[Op, list[Op]] = {}
    for op in graph.ops:
        for body in op.bodies:
            fuse(body)
        if op.type == "Mean":
            instead |= _moments(op)
        elif op.type == "PreventGradient":
            _read_mark(op)
    graph.ops = [each for op in graph.ops for each in instead.get(op, [op])]
    graph.prune()


def _sum_in_each_row(x: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.reduce_sum(x, axis=0, keepdims=True), tf.shape(x))


def _read_mark(op: Op) -> None:
    message = op.attr("message").decode()
    if message == _NEEDED:
        op.type, op.kept = "NeededWhole", True
        op.function = lambda x: [x]
    elif message == _MICRO_BATCH_SUM:
        op.type, op.function = "MicroBatchSum", lambda x: [_sum_in_each_row(x)]
        op.inputs = [_producer(_producer(op.inputs[0]).inputs[0]).inputs[0]]


def _moments(variance: Op) -> dict[Op, list[Op]]:
    """Join a mean and a variance over the first axis, so that one exchange can pool both."""
    squares = variance.inputs[0].op
    if squares is None or squares.type != "SquaredDifference":
        return {}
    x, mean = squares.inputs[0], squares.inputs[1].op
    if mean is None or mean.type != "Mean" or mean.inputs[0] is not x:
        return {}
    axes, shape = _axes(mean), mean.outputs[0].shape
    kept = mean.attr("keep_dims") and variance.attr("keep_dims")
    if not (kept and 0 in axes and axes == _axes(variance) and x.dtype.is_floating and shape):
        return {}

    def both(x: tf.Tensor, axes: tf.Tensor) -> list[tf.Tensor]:
        centre = tf.reduce_mean(x, axes, keepdims=True)
        spread = tf.reduce_mean(tf.math.squared_difference(x, centre), axes, keepdims=True)
        return [tf.stack([centre, spread])]

    stacked, outputs = Tensor(x.dtype, (2, *shape)), [*mean.outputs, *variance.outputs]
    fused = Op("Moments", mean.inputs, [stacked], mean.name, mean.source, both)
    apart = Op("Unpack", [stacked], outputs, mean.name, mean.source, lambda x: tf.unstack(x, 2))
    return {mean: [fused, apart], variance: []}


def _axes(reduction: Op) -> list[int]:
    constant = reduction.inputs[1].op
    if constant is None or constant.type != "Const":
        return []
    return list(tf.make_ndarray(constant.attr("value")).reshape(-1))


def _producer(tensor: Tensor) -> Op:
    assert tensor.op is not None
    return tensor.op
