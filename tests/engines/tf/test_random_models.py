"""Random models, made of ops that keep rows apart and ops that mix them, against stock Keras.

To try more of them, set RANDOM_MODELS to a range of seeds, as in "100:200".
"""

import os
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import tfdist
from tests.support import mirrored

WIDTH = 4
SEEDS = range(*map(int, os.environ.get("RANDOM_MODELS", "2:3").split(":")))
# The number of devices, and `micro_batch_size`.
WAYS = [(2, "auto"), (3, "auto"), (2, 2)]


def rows(x):
    return tf.shape(x)[0]


def centred_gradient(x):
    @tf.custom_gradient
    def function(x):
        return x * 1.0, lambda upstream: upstream - 0.5 * tf.reduce_mean(upstream, 0)

    return function(x)


def straight_through(x):
    return tf.custom_gradient(lambda x: (tf.tanh(x), lambda upstream: upstream))(x)


def repeated(turn, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, turn(s)), (0, x))[1]


def counted(x, layer):
    layer.count.assign_add(tf.cast(rows(x), tf.float32) / 50)
    return x * tf.cos(layer.count)


def remembered(x, layer):
    before = tf.identity(layer.memory)
    layer.memory.assign(0.5 * before + tf.reduce_mean(x, [0, 1]))
    return x + before - 0.5 * layer.memory


def penalized(x, layer):
    layer.add_loss(tf.reduce_sum(tf.square(tf.reduce_mean(x, 0) - 0.1)))
    return x


def masked_mean(x, layer):
    mask = (tf.range(rows(x)) % 3 < 2)[:, None, None]
    return x - tf.reduce_mean(tf.boolean_mask(x, mask[:, 0, 0]), 0) * tf.cast(mask, x.dtype)


def flat(x):
    return tf.reshape(x, [rows(x), -1])


# Each takes an array of rows x 3 x WIDTH and a `Step` for its state, and keeps the shape.
APART = {
    "product": lambda x, s: tf.tanh(x @ s.w),
    "tied": lambda x, s: tf.tanh(x @ s.w) @ tf.transpose(s.w),
    "folded": lambda x, s: tf.reshape(tf.reshape(x, [-1, WIDTH]) @ s.w, tf.shape(x)),
    "time first": lambda x, s: tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2])), [1, 0, 2]),
    "attention": lambda x, s: tf.nn.softmax(tf.einsum("bik,bjk->bij", x @ s.w, x)) @ x,
    "two batches": lambda x, s: tf.subtract(*tf.split(tf.concat([x, tf.sin(x) / 2], 0) @ s.w, 2)),
    "positions": lambda x, s: x + tf.gather(s.w, tf.range(3)),
    "tiled weight": lambda x, s: x * tf.tile(s.w[None, :3], [rows(x), 1, 1]),
    "sort within": lambda x, s: tf.sort(x, -1),
    "gather within": lambda x, s: ops.take_along_axis(x, ops.argsort(x, 1), 1),
    "row count": lambda x, s: x * tf.cast(rows(x), x.dtype) / 6,
    "row number": lambda x, s: x + tf.cast(tf.range(rows(x)), x.dtype)[:, None, None] / 9,
    "branch": lambda x, s: tf.cond(s.w[0, 0] > 0, lambda: tf.sin(x @ s.w), lambda: x * 0.5),
    "loop": lambda x, s: repeated(lambda y: tf.tanh(y @ s.w) + x, x),
    "own gradient": lambda x, s: straight_through(x),
    "recomputed": lambda x, s: tf.recompute_grad(tf.sin)(x),
    "dropout": lambda x, s: keras.random.dropout(x, 0.25, seed=s.seeds),
    "noise": lambda x, s: x + keras.random.normal(ops.shape(x), stddev=0.1, seed=s.seeds),
    "counter": counted,
}
MIXING = {
    "rows to columns": lambda x, s: tf.reshape(tf.transpose(flat(x)), tf.shape(x)),
    "reshaped": lambda x, s: tf.reshape(tf.nn.softmax(tf.reshape(x, [WIDTH, -1])), tf.shape(x)) + x,
    "reversed": lambda x, s: x + tf.gather(x, tf.range(rows(x))[::-1]) / 2,
    "rolled": lambda x, s: x * tf.roll(x, 1, 0) + x,
    "first row": lambda x, s: x - x[:1] / 2,
    "shifted": lambda x, s: tf.concat([x[1:], s.w[None, :3]], 0),
    "sorted": lambda x, s: tf.sort(x, 0),
    "scan": lambda x, s: tf.scan(lambda a, b: a / 2 + b, x),
    "running sum": lambda x, s: tf.cumsum(x) / 3,
    "pairs": lambda x, s: tf.einsum(
        "ab,bij->aij", tf.nn.softmax(flat(x) @ tf.transpose(flat(x))), x
    ),
    "centred": lambda x, s: x - tf.reduce_mean(x, 0) / 2,
    "largest": lambda x, s: x / (1 + tf.reduce_max(tf.abs(x))),
    "branch on rows": lambda x, s: tf.cond(tf.reduce_mean(x) > 0, lambda: x @ s.w, lambda: -x),
    "branch on count": lambda x, s: tf.cond(rows(x) > 5, lambda: x[::-1], lambda: x * x),
    "mixing loop": lambda x, s: repeated(lambda y: y - tf.reduce_mean(y @ s.w, 0), x),
    "map": lambda x, s: tf.map_fn(lambda row: tf.sin(row @ s.w), x),
    "mixing gradient": lambda x, s: centred_gradient(x),
    "shuffled": lambda x, s: x + keras.random.shuffle(tf.stop_gradient(x), seed=s.seeds) / 2,
    "mask": masked_mean,
    "memory": remembered,
    "penalty": penalized,
}
LAYERS = {
    "Dense": lambda: keras.layers.Dense(WIDTH, "tanh"),
    "Conv1D": lambda: keras.layers.Conv1D(WIDTH, 2, padding="causal", dilation_rate=2),
    "LayerNormalization": lambda: keras.layers.LayerNormalization(epsilon=0.1),
    "GRU": lambda: keras.layers.GRU(WIDTH, return_sequences=True),
}
STEPS = APART | MIXING


class Step(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.seeds = function, keras.random.SeedGenerator(1)
        self.supports_masking = True
        self.w = self.add_weight((WIDTH, WIDTH))
        self.count = self.add_weight((), "zeros", trainable=False)
        self.memory = self.add_weight((WIDTH,), "zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        # The weight has a gradient whether or not the function uses it.
        return tf.ensure_shape(self.function(x, self), x.shape) + self.w[0]


def trained(seed, fit):
    """Return the model's steps, and its state and logs after `fit`."""
    random = np.random.default_rng(seed)
    names = [random.choice(list(each)) for each in (APART, APART, MIXING, STEPS | LAYERS)]
    names = list(map(str, random.permutation(names)))
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            keras.layers.Embedding(9, WIDTH, "glorot_uniform", mask_zero=bool(seed % 2)),
            # Equal tokens would tie in a sort, and rounding would decide their order.
            Step(lambda x, s: x + tf.sin(tf.reshape(tf.cumsum(tf.ones(tf.size(x))), tf.shape(x)))),
            *(LAYERS[name]() if name in LAYERS else Step(STEPS[name]) for name in names),
            keras.layers.Dense(2),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", metrics=["mae"], jit_compile=False)
    count = 14 + random.integers(1, 7)
    x, y = random.integers(0, 9, (count, 3)), random.normal(size=(count, 3, 2))
    history = fit(model, x, y, batch_size=7, shuffle=False, verbose=0)
    state = [variable.numpy() for variable in [*model.variables, *model.optimizer.variables]]
    return names, [*state, *history.history.values()]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_trains_as_on_one_device(seed):
    devices, size = way = WAYS[seed % len(WAYS)]
    names, expected = trained(seed, keras.Model.fit)
    _, found = trained(seed, partial(tfdist.fit, strategy=mirrored(devices), micro_batch_size=size))
    for ours, stock in zip(found, expected, strict=True):
        rounding = 1e-5 * max(1.0, np.abs(stock).max())
        np.testing.assert_allclose(ours, stock, 0, rounding, False, f"{names} with {way}")
