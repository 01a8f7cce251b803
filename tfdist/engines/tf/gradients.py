"""Summing the replicas' gradients in few reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfdist.engines.tf.replica_protocol import Replicas
from tfdist.hardware.description import is_cpu

Kind = TypeVar("Kind")

# The ops in which a weight's gradient is added up over the rows.
_ROW_SUMS = {"MatMul", "BatchMatMulV2", "Einsum", "Sum", "BiasAddGrad", "Conv2DBackpropFilter"}
_BUCKET_VALUES = 1 << 23
# On a CPU, copying so many into a buffer and out again costs more than an exchange of their own.
_DEAR_TO_COPY_VALUES = 1 << 18


def sum_gradients(
    replicas: Replicas,
    per_replica: Sequence[Sequence[Any]],
    shapes: Sequence[tf.TensorShape],
    dtypes: Sequence[tf.DType | None],
    devices: Sequence[str | None],
    owners: Sequence[int],
) -> list[Any]:
    """Dense gradients travel in flat buffers of 32 MiB or so; sparse ones as the rows they touch.

    `dtypes` are those in which one device computes each gradient, and None where it has none: an
    XLA pass gives zeros there, and weight decay would then move what Keras leaves alone.
    `devices` are those that the sums are wanted on. `owners` are the ranks that keep them: a
    buffer has one, so that the others can free it.
    """
    summed: list[Any] = [None] * len(shapes)
    dense: dict[tuple[tf.DType, str | None, int], list[int]] = {}
    for index, gradient in enumerate(per_replica[0]):
        if isinstance(gradient, tf.Tensor) and dtypes[index] is not None:
            dense.setdefault((gradient.dtype, devices[index], owners[index]), []).append(index)
        elif gradient is not None and dtypes[index] is not None:
            local = [(each[index].values, each[index].indices) for each in per_replica]
            slices = [tf.IndexedSlices(*p, gradient.dense_shape) for p in replicas.collect(local)]
            summed[index] = add_gradients(slices)

    alone = 0 if replicas.count == 1 else None
    if replicas.count > 1 and any(is_cpu(str(device)) for device in devices):
        alone = _DEAR_TO_COPY_VALUES
    for (dtype, device, _), indices in buckets(dense, shapes, alone):

        def flatten(replica: int, indices: list[int] = indices) -> tf.Tensor:
            gradients = [unrounded(per_replica[replica][i], devices[i]) for i in indices]
            return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], axis=0)

        sizes = [shapes[index].num_elements() for index in indices]
        pieces = tf.split(replicas.sum(flatten, device), sizes)
        for index, piece in zip(indices, pieces, strict=True):
            # In float16 the sum must overflow where one device's does, or the loss scale drifts.
            summed[index] = tf.reshape(tf.cast(tf.cast(piece, dtypes[index]), dtype), shapes[index])
    return summed


def buckets(
    groups: dict[Kind, list[int]], shapes: Sequence[tf.TensorShape], alone: int | None = None
) -> Iterator[tuple[Kind, list[int]]]:
    """The last layers' first: their sum travels while the backward pass goes on.

    An array with `alone` values or more gets a bucket of its own.
    """
    for kind, indices in groups.items():
        bucket, size = [], 0
        for index in reversed(indices):
            if alone is not None and shapes[index].num_elements() >= alone:
                yield kind, [index]
                continue
            bucket.append(index)
            size += shapes[index].num_elements()
            if size >= _BUCKET_VALUES:
                yield kind, bucket
                bucket, size = [], 0
        if bucket:
            yield kind, bucket


def add_gradients(gradients: Sequence[Any]) -> Any:
    """Add as TensorFlow's autodiff does: None adds nothing, and sparse ones stay sparse."""
    present = [gradient for gradient in gradients if gradient is not None]
    if len(present) < 2:
        return present[0] if present else None
    if not all(isinstance(gradient, tf.IndexedSlices) for gradient in present):
        return tf.add_n([tf.convert_to_tensor(gradient) for gradient in present])
    # Repeated rows are not merged: Keras's optimizers square each occurrence apart.
    return tf.IndexedSlices(
        tf.concat([gradient.values for gradient in present], axis=0),
        tf.concat([tf.cast(gradient.indices, tf.int64) for gradient in present], axis=0),
        present[0].dense_shape,
    )


def _left_unrounded(home: str | None) -> tuple[tf.DType, ...]:
    """The dtypes that the device adds up in float32 anyway. A GPU would lose its tensor cores."""
    if home is None:  # a TPU
        return tf.float16, tf.bfloat16
    return (tf.float16,) if is_cpu(home) else ()


def unrounded(gradient: tf.Tensor, home: str | None) -> tf.Tensor:
    """A half-precision gradient, with its sum over rows left in float32 where that costs nothing.

    One device rounds that sum once; replicas and pieces would each round their part.
    """
    if gradient.op.type != "Cast" or gradient.op.inputs[0].dtype not in _left_unrounded(home):
        return gradient
    op = gradient.op.inputs[0].op
    while op.type == "Reshape":  # the caller flattens anyway
        op = op.inputs[0].op
    if op.type not in _ROW_SUMS:
        return gradient
    inputs = [tf.cast(x, gradient.dtype) if x.dtype.is_floating else x for x in op.inputs]
    attributes = {**op.node_def.attr, "T": gradient.op.node_def.attr["DstT"]}
    return op.graph.create_op(op.type, inputs, attrs=attributes).outputs[0]
