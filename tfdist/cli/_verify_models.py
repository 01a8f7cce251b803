"""The models of `tfdist doctor --verify`. Each has a part that naive data parallelism breaks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

_LENGTH, _TOKENS, _FEATURES = 12, 50, 6


def make_data(rows: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the inputs of all the models, and a target."""
    random = np.random.default_rng(0)
    numbers = random.normal(size=(rows, _FEATURES)).astype("float32")
    tokens = random.integers(0, _TOKENS, (rows, _LENGTH), "int32")
    target = numbers[:, :1] * numbers[:, 1:2] + tokens[:, -1:] % 2
    return {"numbers": numbers, "tokens": tokens}, target.astype("float32")


def _batch_norm(width: int) -> keras.Model:
    numbers = keras.Input((_FEATURES,), name="numbers")
    hidden = layers.BatchNormalization()(layers.Dense(width, "tanh")(numbers))
    return keras.Model(numbers, layers.Dense(1)(layers.Dense(width, "tanh")(hidden)))


def _attention(width: int) -> keras.Model:
    tokens = keras.Input((_LENGTH,), dtype="int32", name="tokens")
    hidden = layers.Embedding(_TOKENS, width, embeddings_initializer="glorot_uniform")(tokens)
    hidden = layers.LayerNormalization()(hidden)
    hidden += layers.MultiHeadAttention(2, width // 2)(hidden, hidden)
    return keras.Model(tokens, layers.Dense(1)(layers.GlobalAveragePooling1D()(hidden)))


def _rnn(width: int) -> keras.Model:
    tokens = keras.Input((_LENGTH,), dtype="int32", name="tokens")
    hidden = layers.LSTM(width)(layers.Embedding(_TOKENS, width)(tokens))
    return keras.Model(tokens, layers.Dense(1)(hidden))


def _own_step(width: int) -> keras.Model:
    numbers = keras.Input((_FEATURES,), name="numbers")
    hidden = layers.Dense(width, "tanh")(layers.Dense(width, "tanh")(numbers))
    kind = OwnJaxStep if keras.backend.backend() == "jax" else OwnTensorFlowStep
    return kind(numbers, layers.Dense(1)(hidden))


def _spread_loss(y: Any, predicted: Any) -> Any:
    """Return the squared error, plus a term that no part of a batch can compute alone."""
    return ops.mean(ops.square(y - predicted)) + ops.square(ops.var(y) - ops.var(predicted)) / 10


class OwnTensorFlowStep(keras.Model):
    def train_step(self, data: Any) -> Any:
        import tensorflow as tf

        x, y = data
        with tf.GradientTape() as tape:
            loss = _spread_loss(y, self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}


class OwnJaxStep(keras.Model):
    def train_step(self, state: Any, data: Any) -> Any:
        import jax

        (weights, fixed, slots, totals), (x, y) = state, data
        loss, gradients = jax.value_and_grad(
            lambda tried: _spread_loss(y, self.stateless_call(tried, fixed, x, training=True)[0])
        )(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        totals = self.metrics[0].stateless_update_state(totals, loss)
        return {"loss": self.metrics[0].stateless_result(totals)}, (weights, fixed, slots, totals)


# By name: the input that a model takes, and a function from a width to that model.
MODELS: dict[str, tuple[str, Callable[[int], keras.Model]]] = {
    "BatchNormalization": ("numbers", _batch_norm),
    "attention": ("tokens", _attention),
    "LSTM": ("tokens", _rnn),
    "own train_step": ("numbers", _own_step),
}
