"""BatchNormalization with the statistics of the global batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from tfdist.model import internals


class PaddingWouldCount(Exception):
    """Rows of padding cannot be kept out of something. Its message says what."""


def batch_norm_layers(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Those that use the batch's statistics in training; a frozen one uses its moving ones."""
    kind = keras.layers.BatchNormalization
    return [layer for layer in layers if isinstance(layer, kind) and layer.trainable]


def global_statistics(
    layers: Iterable[keras.Layer], all_gather: Callable[[Any], Any], real_rows: Any = None
) -> AbstractContextManager[None]:
    """While tracing: `all_gather` stacks every replica's value, and is differentiable.

    `real_rows` marks the rows that are not padding, where there is any.
    """

    def moments(layer: keras.Layer, inputs: Any, mask: Any) -> tuple[Any, Any]:
        if real_rows is not None:
            if inputs.shape[0] != real_rows.shape[0]:
                raise PaddingWouldCount(f'the statistics of "{layer.name}"')
            rows = ops.reshape(real_rows, (-1,) + (1,) * (len(inputs.shape) - 2))
            mask = rows if mask is None else ops.logical_and(ops.cast(mask, "bool"), rows)
        counts, means, variances = ops.unstack(
            all_gather(_local_moments(inputs, mask, layer.axis)), 3, axis=1
        )
        shares = ops.divide_no_nan(counts, ops.sum(counts, axis=0))
        mean = ops.sum(shares * means, axis=0)
        # Pooling variances takes one exchange, and does not cancel as E[x²] - E[x]² would.
        return mean, ops.sum(shares * (variances + ops.square(means - mean)), axis=0)

    return internals.moments_replaced(batch_norm_layers(layers), moments)


def fixed_statistics(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Normalise by the moving statistics, so that no row affects another."""

    def moments(layer: keras.Layer, inputs: Any, mask: Any) -> tuple[Any, Any]:
        moving = layer.moving_mean, layer.moving_variance
        return ops.cast(moving[0], inputs.dtype), ops.cast(moving[1], inputs.dtype)

    return internals.moments_replaced(batch_norm_layers(layers), moments)


def _local_moments(inputs: Any, mask: Any, axis: int) -> Any:
    """The count, mean and variance of each channel on this replica, stacked."""
    rank = len(inputs.shape)
    axes = [other for other in range(rank) if other != axis % rank]
    if mask is None:
        mean, variance = ops.moments(inputs, axes)
        count = ops.prod(ops.stack([ops.shape(inputs)[other] for other in axes]))
        return ops.stack([ops.zeros_like(mean) + ops.cast(count, mean.dtype), mean, variance])
    present = ops.broadcast_to(ops.expand_dims(ops.cast(mask, "bool"), -1), ops.shape(inputs))
    count = ops.sum(ops.cast(present, inputs.dtype), axes, keepdims=True)

    def masked_mean(values: Any) -> Any:
        return ops.divide_no_nan(ops.sum(ops.where(present, values, 0), axes, keepdims=True), count)

    mean = masked_mean(inputs)
    variance = masked_mean(ops.square(ops.where(present, inputs - mean, 0)))
    return ops.reshape(ops.stack([count, mean, variance]), (3, inputs.shape[axis]))
