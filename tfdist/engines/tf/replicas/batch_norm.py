"""BatchNormalization with the statistics of each micro-batch, for a user who has asked for that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tfdist.model.batch_norm import batch_norm_layers
from tfdist.model.internals import all_layers
from tfdist.model.rows.fusions import micro_batch_sum
from tfdist.model.watching import calls_watched


def statistics_by_micro_batch(model: keras.Model) -> AbstractContextManager[None]:
    """Return a context in which traced BatchNormalization takes each micro-batch's statistics.

    A layer with `renorm` or its own `call` keeps the whole batch's statistics.
    """
    stock = keras.layers.BatchNormalization.call
    layers = [each for each in batch_norm_layers(all_layers(model)) if type(each).call is stock]
    return calls_watched([each for each in layers if not getattr(each, "renorm", False)], _call)


def _call(layer: keras.Layer, call: Callable[[], Any], arguments: Any) -> Any:
    (inputs, *_), keywords = arguments
    if not keywords.get("training"):
        return call()
    x = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    channel = layer.axis % x.shape.rank
    others = [axis for axis in range(1, x.shape.rank) if axis != channel]
    counted, mask = tf.ones_like(x), keywords.get("mask")
    if mask is not None:
        counted *= tf.cast(mask, x.dtype)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        return micro_batch_sum(tf.reduce_sum(values, others, keepdims=True))

    def by_channel(variable: keras.Variable) -> tf.Tensor:
        shape = [-1 if axis == channel else 1 for axis in range(x.shape.rank)]
        return tf.reshape(tf.cast(variable, x.dtype), shape)

    count = total(counted)
    mean = tf.math.divide_no_nan(total(counted * x), count)
    variance = tf.math.divide_no_nan(total(counted * tf.square(x - mean)), count)
    for moving, found in [(layer.moving_mean, mean), (layer.moving_variance, variance)]:
        overall = tf.reshape(tf.reduce_mean(found, axis=0), [-1])
        moving.assign(tf.cast(moving, x.dtype) * layer.momentum + overall * (1 - layer.momentum))
    outputs = (x - mean) * tf.math.rsqrt(variance + layer.epsilon)
    outputs = outputs * by_channel(layer.gamma) if layer.scale else outputs
    outputs = outputs + by_channel(layer.beta) if layer.center else outputs
    return tf.cast(outputs, layer.compute_dtype)
