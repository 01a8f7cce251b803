"""Groups of ops that the proof treats as one, and marks that a trace can leave for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist.model.rows.graph import NEEDED_WHOLE, Graph, Op, Tensor

_MICRO_BATCH_SUM = "tfdist: a sum over each micro-batch"


@tf.custom_gradient
def micro_batch_sum(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """Give each row the sum over its own micro-batch. An unsplit batch is one micro-batch."""

    def marked(value: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.PreventGradient(input=_sum_in_each_row(value), message=_MICRO_BATCH_SUM)

    return marked(x), micro_batch_sum


def needed_whole(x: tf.Tensor) -> tf.Tensor:
    """Have every replica compute all of a tensor, even one that makes no use of it."""
    return tf.raw_ops.PreventGradient(input=x, message=NEEDED_WHOLE)


def fuse(graph: Graph) -> None:
    """Rewrite the graph, and the bodies of its loops and branches, in place."""
    _merge_repeated_scalars(graph)
    instead: dict[Op, list[Op]] = {}
    for op in graph.ops:
        for body in op.bodies:
            fuse(body)
        if op.type == "Mean" and op not in instead:
            instead |= _moments(op)
        elif op.type == "Equal":
            _wait_for_gradient(op)
        elif op.type == "PreventGradient":
            _read_mark(op)
    graph.ops = [each for op in graph.ops for each in instead.get(op, [op])]
    graph.prune()


def _merge_repeated_scalars(graph: Graph) -> None:
    """Merge identical scalar ops, which an optimizer repeats for each weight on each replica."""
    first: dict[tuple[Any, ...], Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    writes: Counter[Tensor] = Counter()
    for op in graph.ops:
        op.inputs = [same.get(tensor, tensor) for tensor in op.inputs]
        writes.update(op.writes)
        if op.unrepeatable:  # Python code may assign any variable
            first.clear()
        if op.has_effect or op.bodies or op.function or len(op.outputs) != 1:
            continue
        (result,) = op.outputs
        if result.shape == () and (result.dtype.is_floating or result.dtype.is_integer):
            attributes = sorted((k, v.SerializeToString()) for k, v in op.attributes.items())
            key = op.type, op.needs_xla, *op.inputs, *map(writes.get, op.reads), *attributes
            same[result] = first.setdefault(key, result)
    graph.outputs = [same.get(tensor, tensor) for tensor in graph.outputs]
    graph.prune()


def _sum_in_each_row(x: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.reduce_sum(x, axis=0, keepdims=True), tf.shape(x))


def _read_mark(op: Op) -> None:
    if op.attr("message").decode() == _MICRO_BATCH_SUM:
        op.type, op.function = "MicroBatchSum", lambda x: [_sum_in_each_row(x)]
        op.inputs = [_producer(_producer(op.inputs[0]).inputs[0]).inputs[0]]


def _wait_for_gradient(op: Op) -> None:
    """Replace the op by which rematerialization waits for a gradient, so that none is gathered.

    It compares the gradient's first value, as a bool, with itself. That is true of any part of
    the gradient, so each replica can use its own.
    """
    source = op.inputs[0]
    if source is not op.inputs[1] or source.dtype != tf.bool:
        return
    for kind in ("Cast", "Max", "StridedSlice", "Reshape"):
        if source.op is None or source.op.type != kind or op.outputs[0].shape != ():
            return
        source = source.op.inputs[0]

    def true_after(gradient: tf.Tensor) -> list[tf.Tensor]:
        first = tf.cast(tf.reduce_max(tf.reshape(gradient, [-1])[:1]), tf.bool)
        return [tf.equal(first, first)]

    op.type, op.inputs, op.function = "TrueAfter", [source], true_after


def _moments(mean: Op) -> dict[Op, list[Op]]:
    """Join a mean and a variance over the first axis, so that one exchange can pool both."""
    x, axes, shape = mean.inputs[0], _axes(mean), mean.outputs[0].shape
    if not (mean.attr("keep_dims") and 0 in axes and x.dtype.is_floating and shape):
        return {}

    def readers(ops: list[Op], kind: str) -> list[Op]:
        return [reader for op in ops for reader in op.outputs[0].readers if reader.type == kind]

    def deviations(kind: str) -> list[Op]:
        return [op for op in readers([mean], kind) if op.inputs == [x, *mean.outputs]]

    def means(ops: list[Op]) -> list[Op]:
        return [op for op in readers(ops, "Mean") if op.attr("keep_dims") and _axes(op) == axes]

    variances = means(deviations("SquaredDifference") + readers(deviations("Sub"), "Square"))
    if not variances:
        return {}
    variance = variances[0]

    def both(x: tf.Tensor, axes: tf.Tensor) -> list[tf.Tensor]:
        centre = tf.reduce_mean(x, axes, keepdims=True)
        spread = tf.reduce_mean(tf.math.squared_difference(x, centre), axes, keepdims=True)
        return [tf.stack([centre, spread])]

    stacked, outputs = Tensor(x.dtype, (2, *shape)), [*mean.outputs, *variance.outputs]
    fused = Op("Moments", mean.inputs, [stacked], mean.name, mean.source, both)
    apart = Op("Unpack", [stacked], outputs, mean.name, mean.source, lambda x: tf.unstack(x, 2))
    # TensorFlow 2.22 also takes the mean distance from the mean, which is zero but for rounding.
    for op in means(deviations("Sub")):
        op.type, op.inputs, op.function = "ZerosLike", outputs[:1], lambda x: [tf.zeros_like(x)]
    return {mean: [fused, apart], variance: []}


def _axes(reduction: Op) -> list[int]:
    constant = reduction.inputs[1].op
    if constant is None or constant.type != "Const":
        return []
    return list(tf.make_ndarray(constant.attr("value")).reshape(-1))


def _producer(tensor: Tensor) -> Op:
    assert tensor.op is not None
    return tensor.op
