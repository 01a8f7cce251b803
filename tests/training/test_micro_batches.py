"""Micro-batches beyond the parity suite: their size, and a device that runs out of memory."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfdist
from tests.parity.models import contrastive_loss
from tests.support import (
    ON_TENSORFLOW,
    assert_same_logs,
    assert_same_weights,
    mlp,
    quick_mlp,
    regression,
)

X, Y = regression(32)
QUIET = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}


def devour(x, rows, most):
    """Ask for more memory than any machine has, if there are more than `most` rows."""
    line = x[0, 0] + ops.arange(2**23 if rows > most else 16, dtype="float32")
    return ops.sum(ops.sort(line[:, None] * line) * line)


class Hungry(layers.Layer):
    """Stands for a device that has no room for a backward pass on more than `most` rows."""

    marks_only = False

    def __init__(self, most):
        super().__init__()
        self.most = most

    def call(self, x):
        @ops.custom_gradient
        def identity(x):
            def gradient(*given, upstream=None):
                upstream = given[0] if upstream is None else upstream
                if not ON_TENSORFLOW:
                    import jax

                    jax.debug.callback(lambda _: None, devour(upstream, x.shape[0], self.most))
                    return upstream
                if self.marks_only:
                    return upstream + 0 * ops.sinh(upstream)
                return upstream + 0 * devour(upstream, x.shape[0], self.most)

            return x, gradient

        return identity(x)

    def compute_output_shape(self, shape):
        return shape


@pytest.fixture
def room_for_four_rows(monkeypatch):
    """On TensorFlow no op can tell that it runs in a micro-batch, so a kernel has to."""
    if not ON_TENSORFLOW:
        return
    from tfdist.engines.tf.replicas import kernels, tracing

    def copy(op, inputs, copy=kernels.copy, **changed):
        if op.type == "Sinh":
            return [inputs[0] * devour(inputs[0], inputs[0].shape[0], 4)]
        return copy(op, inputs, **changed)

    def keras_step(*arguments, step=tracing.keras_step):
        with monkeypatch.context() as patch:
            patch.setattr(Hungry, "marks_only", True)
            return step(*arguments)

    monkeypatch.setattr(kernels, "copy", copy)
    monkeypatch.setattr(tracing, "keras_step", keras_step)


def hungry(most, width=8):
    keras.utils.set_random_seed(0)
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    middle = Hungry(most), layers.Dense(width), layers.Dense(width)
    return quick_mlp(*middle, optimizer=optimizer, metrics=["mae"])


@pytest.mark.parametrize("width", [8, 1600])  # the larger is too large to be copied first
def test_auto_halves_on_running_out_of_memory_and_loses_no_step(width, room_for_four_rows):
    ours, stock = hungry(4, width), hungry(16, width)
    with pytest.warns(tfdist.TfdistWarning, match="no room for a train step on (16|8) rows"):
        history = tfdist.fit(ours, X, Y, strategy="single", **QUIET)
    assert history.plan.micro_batch_size == 4
    assert_same_logs(history.history, stock.fit(X, Y, **QUIET).history)
    assert_same_weights(ours, stock)


def test_a_size_that_was_asked_for_is_not_halved(room_for_four_rows):
    model = hungry(4)
    with pytest.raises(tfdist.TfdistError, match=r"out of memory.* micro_batch_size=4"):
        tfdist.fit(model, X, Y, strategy="single", micro_batch_size=8, **QUIET)
    assert_same_weights(model, hungry(4), tolerance=0)


def test_auto_starts_from_the_estimate_and_keeps_a_coupled_loss_exact(monkeypatch):
    def build():
        keras.utils.set_random_seed(0)
        return quick_mlp(layers.Dense(2048, "tanh"), loss=contrastive_loss, outputs=4)

    x, labels = regression(256)[0], np.arange(256)[:, None] % 3
    ours, stock, arguments = build(), build(), {**QUIET, "batch_size": 256}
    monkeypatch.setenv("TFDIST_DEVICE_MEMORY", "3MB")
    history = tfdist.fit(ours, x, labels, strategy="single", **arguments)
    assert 1 < history.plan.micro_batch_size < 256
    assert_same_logs(history.history, stock.fit(x, labels, **arguments).history)
    assert_same_weights(ours, stock)


def test_the_backward_pass_sees_the_dropout_masks_of_the_forward_pass():
    class Sum(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_pred)

    dense = layers.Dense(64, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, layers.Dropout(0.5)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, out: ops.sum(out, -1), metrics=[Sum()])
    ones = np.ones((8, 1))
    history = tfdist.fit(model, ones, ones, verbose=0, strategy="single", micro_batch_size=2)
    # The loss is linear in the kernel, so the step's sum is the loss itself.
    step = (1 - dense.kernel.numpy()).sum()
    assert step == pytest.approx(history.history["sum"][0] / 8) and step != 64


def test_a_model_that_mixes_its_rows_is_exact_or_not_worked_in_micro_batches():
    def build():
        return mlp(layers.Lambda(lambda x: x - ops.mean(x, axis=0), output_shape=(8,)))

    ours, stock = build(), build()
    warns = pytest.warns(tfdist.TfdistWarning, match="all of a batch at once")
    with nullcontext() if ON_TENSORFLOW else warns:
        history = tfdist.fit(ours, X, Y, strategy="single", micro_batch_size=4, **QUIET)
    assert history.plan.micro_batch_size == (4 if ON_TENSORFLOW else None)
    stock.fit(X, Y, **QUIET)
    assert_same_weights(ours, stock)


def test_a_micro_batch_size_gives_batch_normalization_each_micro_batchs_statistics():
    class ByFours(layers.BatchNormalization):
        def call(self, x, training=False):
            fours = ops.reshape(x, (-1, 4, 8))
            mean, variance = ops.moments(fours, [1], keepdims=True)
            for moving, found in [(self.moving_mean, mean), (self.moving_variance, variance)]:
                moving.assign(0.99 * moving + 0.01 * ops.mean(found, axis=(0, 1)))
            normal = (fours - mean) * ops.rsqrt(variance + self.epsilon)
            return ops.reshape(normal, (-1, 8)) * self.gamma + self.beta

    ours, stock = quick_mlp(layers.BatchNormalization()), quick_mlp(ByFours())
    with pytest.warns(tfdist.TfdistWarning, match="statistics from micro-batches"):
        tfdist.fit(ours, X, Y, strategy="single", micro_batch_size=4, **QUIET)
    stock.fit(X, Y, **QUIET)
    assert_same_weights(ours, stock)


def test_a_batch_normalization_with_its_own_call_keeps_it():
    class Rectified(layers.BatchNormalization):
        def call(self, x, training=False):
            return ops.relu(super().call(x, training=training))

    # Every micro-batch has the same rows, and so the whole batch's statistics.
    data = np.tile(X[:4], (8, 1)), np.tile(Y[:4], (8, 1))
    ours, stock = quick_mlp(Rectified()), quick_mlp(Rectified())
    with pytest.warns(tfdist.TfdistWarning, match="statistics from micro-batches"):
        tfdist.fit(ours, *data, strategy="single", micro_batch_size=4, **QUIET)
    stock.fit(*data, **QUIET)
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_micro_batches_weigh_a_language_models_loss_by_its_unmasked_tokens(reduction):
    def build():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4), layers.Dense(9)]
        model = keras.Sequential(stack)
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0, reduction=reduction)
        model.compile("sgd", loss, weighted_metrics=["accuracy"])
        model.supports_jit = not ON_TENSORFLOW
        return model

    random = np.random.default_rng(0)
    tokens = random.integers(1, 9, (32, 6)) * (np.arange(6) < random.integers(0, 7, (32, 1)))
    data = {"x": tokens, "y": tokens[:, ::-1], "sample_weight": random.uniform(size=(32, 6))}
    ours, stock = build(), build()
    history = tfdist.fit(ours, **data, strategy="mirrored", micro_batch_size=1, **QUIET)
    assert_same_logs(history.history, stock.fit(**data, **QUIET).history)
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_metric_that_couples_rows_sees_the_whole_batch(wrapped):
    def build():
        largest = keras.metrics.MeanMetricWrapper(lambda y, out: ops.max(y - out), name="largest")
        return quick_mlp(metrics=[largest if wrapped else keras.metrics.PearsonCorrelation(axis=0)])

    history = tfdist.fit(build(), X, Y, strategy="single", micro_batch_size=4, **QUIET)
    assert_same_logs(history.history, build().fit(X, Y, **QUIET).history)
