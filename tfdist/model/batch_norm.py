"""Finding the BatchNormalization layers that mix a batch's rows, and fixing their statistics."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from tfdist.model import internals


def batch_norm_layers(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Return the layers that normalise by batch statistics. A frozen one uses its moving ones."""
    kind = keras.layers.BatchNormalization
    return [layer for layer in layers if isinstance(layer, kind) and layer.trainable]


def fixed_statistics(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Normalise by the moving statistics, so that no row affects another."""

    def moments(layer: keras.Layer, inputs: Any, mask: Any) -> tuple[Any, Any]:
        moving = layer.moving_mean, layer.moving_variance
        return ops.cast(moving[0], inputs.dtype), ops.cast(moving[1], inputs.dtype)

    return internals.moments_replaced(batch_norm_layers(layers), moments)
