"""`tf.random` on a mesh. XLA ignores its seeds, so each op becomes a stateless one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tfdist.engines.tf.bridge.internals import ops_replaced

# Ops beyond this many share a counter, which changes their draws but not their randomness.
_COUNTERS = 64
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, 0, 1, dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, dtype, rows: tf.gather(
        rows, tf.argsort(tf.random.stateless_uniform(tf.shape(rows)[:1], seed, None, None, "int32"))
    ),
    "RandomGamma": lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
        tf.concat([shape, tf.shape(alpha, shape.dtype)], 0), seed, alpha, dtype=dtype
    ),
}
_states: weakref.WeakKeyDictionary[keras.Model, tf.Variable] = weakref.WeakKeyDictionary()


def state_of_draws(model: keras.Model) -> tf.Variable:
    """Return the model's variable of per-op counters, which ends with a key for unseeded ops."""
    if model not in _states:
        with tf.device("CPU:0"):
            key = tf.random.uniform([1], 0, 2**62, tf.int64)
            start = tf.concat([tf.zeros([_COUNTERS], tf.int64), key], 0)
            _states[model] = tf.Variable(start, trainable=False)
    return _states[model]


def stateless_draws(state: tf.Variable) -> AbstractContextManager[None]:
    """Return a context in which traced `tf.random` ops become stateless ones on `state`.

    As in TensorFlow, ops with equal seeds draw alike, and anew at each run.
    """
    numbers = itertools.count()

    def replace(op: tf.Operation) -> tf.Tensor | None:
        if op.type not in _STATELESS:
            return None
        number, seeds = next(numbers), (op.get_attr("seed"), op.get_attr("seed2"))
        slot = number % _COUNTERS
        now = state.assign_add(tf.one_hot(slot, _COUNTERS + 1, dtype=tf.int64))
        key = tf.constant(hash(seeds), tf.int64) if any(seeds) else now[-1] + number
        drawn = _STATELESS[op.type](tf.stack([key, now[slot]]), op.outputs[0].dtype, *op.inputs)
        drawn.set_shape(op.outputs[0].shape)
        return tf.stop_gradient(drawn) if op.type != "RandomGamma" else drawn

    return ops_replaced(replace)
