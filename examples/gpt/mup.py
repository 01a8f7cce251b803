"""A small GPT in the maximal-update parametrisation (Yang et al., 2022), for Adam.

In it, the best learning rate of a narrow model is also that of a wide one. At `BASE_WIDTH` it is
the standard parametrisation.
"""

from __future__ import annotations

from typing import Any

import keras
from keras import layers, ops

BASE_WIDTH, HEAD_WIDTH, VOCABULARY = 16, 16, 256


class ScaledDense(layers.Layer):
    """A matrix that Adam moves `rate` times as fast as other weights.

    Adam's steps do not depend on a gradient's size. So a kernel that is stored 1 / `rate` times as
    large, and multiplied by `rate`, learns at that rate with no change to the optimizer.
    """

    def __init__(self, units: int, rate: float, gain: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.units, self.rate, self.gain = units, rate, gain
        self.seed = keras.initializers.RandomNormal().seed

    def build(self, input_shape: tuple[int, ...]) -> None:
        spread = self.gain / input_shape[-1] ** 0.5 / self.rate
        start = keras.initializers.RandomNormal(stddev=spread, seed=self.seed)
        self.kernel = self.add_weight(shape=(input_shape[-1], self.units), initializer=start)

    def call(self, x: Any) -> Any:
        return ops.matmul(x, self.kernel) * self.rate


class Block(layers.Layer):
    """Wider models get more heads of one width, so attention's own scale need not change."""

    def __init__(self, width: int, rate: float, **settings: Any) -> None:
        super().__init__(**settings)
        self.norms = [layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]
        self.heads, self.merge = ScaledDense(3 * width, rate), ScaledDense(width, rate)
        self.expand, self.contract = ScaledDense(4 * width, rate), ScaledDense(width, rate)

    def call(self, x: Any) -> Any:
        length, width = x.shape[1:]
        heads = self.heads(self.norms[0](x))
        heads = ops.reshape(heads, (-1, length, 3 * width // HEAD_WIDTH, HEAD_WIDTH))
        query, key, value = ops.split(ops.transpose(heads, (0, 2, 1, 3)), 3, axis=1)
        scores = ops.matmul(query, ops.swapaxes(key, 2, 3)) / HEAD_WIDTH**0.5
        attended = ops.matmul(ops.softmax(scores - 1e9 * (1 - ops.tri(length))), value)
        x += self.merge(ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (-1, length, width)))
        return x + self.contract(ops.gelu(self.expand(self.norms[1](x))))


class Positions(layers.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        start = keras.initializers.RandomNormal(stddev=1.0)
        self.table = self.add_weight(shape=input_shape[1:], initializer=start)

    def call(self, x: Any) -> Any:
        return x + self.table


def build(
    width: int, learning_rate: float, length: int, num_layers: int = 2, mup: bool = True
) -> keras.Model:
    """Return a compiled model of bytes. Its last block is named "last_block"."""
    # A matrix's update adds up over its inputs, so it must shrink as they grow in number.
    rate = BASE_WIDTH / width if mup else 1.0
    tokens = keras.Input((length,), dtype="int32")
    start = keras.initializers.RandomNormal(stddev=1.0)
    x = Positions()(layers.Embedding(VOCABULARY, width, embeddings_initializer=start)(tokens))
    for index in range(num_layers):
        x = Block(width, rate, name="last_block" if index == num_layers - 1 else None)(x)
    logits = ScaledDense(VOCABULARY, rate, gain=0.0)(layers.LayerNormalization(epsilon=1e-5)(x))
    model = keras.Model(tokens, logits)
    # Gradients shrink with the width, and the usual epsilon would come to outweigh them.
    optimizer = keras.optimizers.Adam(learning_rate, beta_2=0.95, epsilon=1e-12)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
