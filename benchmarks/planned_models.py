"""The models whose plans are checked. Each ends in the logits of some classes."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers, ops

# Models, by their function's name, and batches that take a GPU between 0.3 and 1.2 GB.
GPU_BATCHES = {
    "mlp": 65536,
    "wide_mlp": 256,
    "normalized_mlp": 65536,
    "cnn": 1024,
    "strided_cnn": 2048,
    "resnet": 512,
    "text_cnn": 1024,
    "lstm": 4096,
    "transformer": 1024,
    "encoder": 512,
}


def mlp() -> keras.Model:
    hidden = [layers.Dense(256, "relu") for _ in range(4)]
    return _compiled(keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)]))


def cnn() -> keras.Model:
    stack = [keras.Input((32, 32, 3))]
    for filters in (16, 32):
        stack += [layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(2)]
        stack.append(layers.MaxPooling2D())
    return _compiled(keras.Sequential([*stack, layers.Flatten(), layers.Dense(10)]))


def transformer(
    blocks: int = 2, width: int = 64, heads: int = 4, length: int = 64, words: int = 500
) -> keras.Model:
    ids = keras.Input((length,), dtype="int32")
    hidden = layers.Embedding(words, width)(ids)
    for _ in range(blocks):
        normal = layers.LayerNormalization()(hidden)
        attention = layers.MultiHeadAttention(heads, width // heads)
        hidden = ops.add(hidden, attention(normal, normal, use_causal_mask=True))
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(hidden))
        hidden = ops.add(hidden, layers.Dense(width)(wide))
    return _compiled(keras.Model(ids, layers.Dense(words)(layers.LayerNormalization()(hidden))))


def normalized_mlp() -> keras.Model:
    stack = [keras.Input((64,))]
    for _ in range(4):
        stack += [layers.Dense(256, "gelu"), layers.LayerNormalization(), layers.Dropout(0.1)]
    return _compiled(keras.Sequential([*stack, layers.Dense(10)]))


def lstm() -> keras.Model:
    return _compiled(keras.Sequential([keras.Input((50, 16)), layers.LSTM(64), layers.Dense(10)]))


def strided_cnn() -> keras.Model:
    stack = [keras.Input((64, 64, 3))]
    for filters in (16, 32, 64):
        stack += [layers.Conv2D(filters, 3, 2), layers.BatchNormalization(), layers.ReLU()]
    return _compiled(keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)]))


def encoder() -> keras.Model:
    hidden = inputs = keras.Input((96, 96))
    for _ in range(3):
        attended = layers.MultiHeadAttention(3, 32)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        wide = layers.Dense(192, "relu")(hidden)
        hidden = layers.LayerNormalization()(hidden + layers.Dense(96)(wide))
    return _compiled(keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(hidden))))


def wide_mlp() -> keras.Model:
    hidden = [layers.Dense(4096, "relu") for _ in range(4)]
    return _compiled(keras.Sequential([keras.Input((4096,)), *hidden, layers.Dense(10)]))


def resnet(blocks: int = 2, width: int = 32) -> keras.Model:
    def convolved(x: keras.KerasTensor) -> keras.KerasTensor:
        convolution = layers.Conv2D(width, 3, padding="same", use_bias=False)
        return layers.BatchNormalization()(convolution(x))

    images = keras.Input((32, 32, 3))
    hidden = ops.relu(convolved(images))
    for _ in range(blocks):
        hidden = ops.relu(hidden + convolved(ops.relu(convolved(hidden))))
    return _compiled(keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(hidden))))


def text_cnn() -> keras.Model:
    stack = [keras.Input((200,), dtype="int32"), layers.Embedding(50_000, 128)]
    stack += [layers.Conv1D(128, 5, activation="relu"), layers.GlobalMaxPooling1D()]
    return _compiled(keras.Sequential([*stack, layers.Dense(10)]))


def data_for(model: keras.Model, rows: int) -> tuple[np.ndarray, np.ndarray]:
    random, (tensor,), (logits,) = np.random.default_rng(0), model.inputs, model.outputs
    shape, classes = (rows, *tensor.shape[1:]), logits.shape[-1]
    x = random.integers(classes, size=shape) if "int" in tensor.dtype else random.normal(size=shape)
    y = random.integers(classes, size=(rows, *logits.shape[1:-1]))
    return x.astype(tensor.dtype), y.astype("int32")


def _compiled(model: keras.Model) -> keras.Model:
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
