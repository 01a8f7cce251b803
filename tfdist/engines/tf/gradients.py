"""Summing the replicas' gradients in one reduction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist.engines.tf.mirrored import Replicas


def sum_gradients(
    replicas: Replicas,
    per_replica: Sequence[Sequence[Any]],
    shapes: Sequence[tf.TensorShape],
    device: str,
) -> list[Any]:
    """Dense gradients travel as one flat buffer a dtype; sparse ones as the rows they touch."""
    summed: list[Any] = [None] * len(shapes)
    dense: dict[tf.DType, list[int]] = {}
    for index, gradient in enumerate(per_replica[0]):
        if isinstance(gradient, tf.Tensor):
            dense.setdefault(gradient.dtype, []).append(index)
        elif gradient is not None:
            summed[index] = add_gradients([gradients[index] for gradients in per_replica])

    for indices in dense.values():

        def flatten(replica: int, indices: list[int] = indices) -> tf.Tensor:
            return tf.concat([tf.reshape(per_replica[replica][i], [-1]) for i in indices], axis=0)

        sizes = [shapes[index].num_elements() for index in indices]
        pieces = tf.split(replicas.sum(flatten, device), sizes)
        for index, piece in zip(indices, pieces, strict=True):
            summed[index] = tf.reshape(piece, shapes[index])
    return summed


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
