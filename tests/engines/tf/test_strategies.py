"""Strategy objects, scopes, and models with a step of their own."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from tensorflow.python.eager import context

import tfdist
from tests.support import (
    FEATURES,
    assert_same_logs,
    assert_same_weights,
    mirrored,
    quick_mlp,
    regression,
    two_output_model,
    two_targets,
)

X, Y = regression(40)
QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


def test_auto_uses_every_device():
    plan = tfdist.fit(quick_mlp(), X, Y, **QUIET).plan
    assert (plan.strategy, plan.devices) == ("mirrored", ("CPU:0", "CPU:1", "CPU:2"))


@pytest.mark.parametrize(
    "strategy",
    [
        lambda: tf.distribute.OneDeviceStrategy("CPU:1"),
        lambda: tf.distribute.MirroredStrategy(["CPU:2", "CPU:1"]),
    ],
    ids=["one device", "two devices without the model's"],
)
def test_a_strategy_object_runs_the_model_on_its_devices(strategy):
    stock, ours = quick_mlp(), quick_mlp()
    stock.fit(X, Y, **QUIET)
    with context.collect_graphs(optimized=True) as graphs:
        plan = tfdist.fit(ours, X, Y, strategy=strategy(), **QUIET).plan
    nodes = [node for graph in graphs for each in graph.library.function for node in each.node_def]
    nodes += [node for graph in graphs for node in graph.node]
    seen = {node.device[-5:] for node in nodes if node.op == "TanhGrad" and node.device}
    assert seen == set(plan.devices) and "CPU:0" not in seen
    assert_same_weights(ours, stock)


def test_a_strategy_over_devices_that_do_not_exist_is_refused():
    with pytest.raises(tfdist.TfdistError, match="uses CPU:3"):
        tfdist.fit(quick_mlp(), X, Y, strategy=mirrored(4))


def adamw():
    return keras.optimizers.AdamW(0.01, global_clipnorm=0.1, use_ema=True)


def accumulating():
    inner = keras.optimizers.SGD(0.05, gradient_accumulation_steps=2)
    return keras.optimizers.LossScaleOptimizer(inner)


@pytest.mark.parametrize(
    ("optimizer", "call_in_scope", "strategy"),
    [
        (adamw, False, "auto"),
        (adamw, True, "auto"),
        (accumulating, False, "auto"),
        (adamw, False, "single"),
    ],
)
def test_a_model_built_in_the_users_scope_trains_the_same(optimizer, call_in_scope, strategy):
    def build():
        return two_output_model(optimizer(), metrics=[["mae"], ["AUC"]])

    users = mirrored(2)
    arguments = {"epochs": 2, "validation_split": 0.18, **QUIET}  # leaves a last batch of one row
    stock = build()
    expected = stock.fit(*two_targets(41), **arguments)
    with users.scope():
        ours = build()
    with users.scope() if call_in_scope else contextlib.nullcontext():
        found = tfdist.fit(ours, *two_targets(41), strategy=strategy, **arguments)

    assert found.plan.replicas == (2 if strategy == "auto" else 1)
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)
    for weight in ours.weights:
        np.testing.assert_array_equal(*users.experimental_local_results(weight.value))


def test_keras_goes_on_with_a_model_built_in_a_scope():
    with mirrored(2).scope():
        model = quick_mlp(
            layers.BatchNormalization(), layers.Dropout(0.1), optimizer="adam", metrics=["mae"]
        )
    tfdist.fit(model, X, Y, **QUIET)
    model.fit(X, Y, **QUIET)
    assert model.optimizer.iterations.numpy() == 10


def test_a_model_from_no_scope_cannot_be_trained_inside_one():
    model = quick_mlp()
    with mirrored(2).scope(), pytest.raises(tfdist.TfdistError, match="outside the `with"):
        tfdist.fit(model, X, Y, **QUIET)


def test_a_model_and_an_optimizer_from_different_scopes_are_refused():
    optimizer = keras.optimizers.Adam()
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((FEATURES,)), layers.Dense(1)])
        model.compile(optimizer, "mse")
    with pytest.raises(tfdist.TfdistError, match="some outside it"):
        tfdist.fit(model, X, Y, **QUIET)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = ops.mean(ops.abs(self(x, training=True) - y))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"last": loss, "nested": {"twice": 2 * loss}}


@pytest.mark.parametrize(
    ("strategy", "scoped", "replicas"),
    [("single", False, 1), ("mirrored", False, 3), ("auto", True, 2)],
)
def test_a_model_with_its_own_train_step_trains_on_every_device(strategy, scoped, replicas):
    def build():
        keras.utils.set_random_seed(0)
        model = OwnStep([keras.Input((FEATURES,)), layers.Dense(1)])
        model.compile("adam")
        return model

    stock = build()
    with mirrored(2).scope() if scoped else contextlib.nullcontext():
        ours = build()
    expected = stock.fit(X, Y, epochs=2, **QUIET)
    found = tfdist.fit(ours, X, Y, epochs=2, strategy=strategy, **QUIET)
    assert (found.plan.replicas, found.plan.split_share) == (replicas, replicas > 1)
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)


def test_an_own_step_may_log_none():
    class LogsNone(OwnStep):
        def train_step(self, data):
            return {**super().train_step(data), "nothing": None}

    model = LogsNone([keras.Input((FEATURES,)), layers.Dense(1)])
    model.compile("sgd")
    assert list(tfdist.fit(model, X, Y, **QUIET).history) == ["last", "twice"]


@pytest.mark.parametrize("metric", ["OneHotMeanIoU", "BinaryIoU"])
def test_a_metric_from_the_users_scope_counts_each_row_once(metric):
    def build():
        arguments = {"num_classes": 2} if metric == "OneHotMeanIoU" else {}
        return quick_mlp(
            outputs=2, metrics=[getattr(keras.metrics, metric)(name="iou", **arguments)]
        )

    targets = np.eye(2, dtype="float32")[(Y[:, 0] > 0).astype(int)]
    with mirrored(2).scope():
        ours = build()
    expected = build().fit(X, targets, epochs=2, **QUIET).history
    assert_same_logs(tfdist.fit(ours, X, targets, epochs=2, **QUIET).history, expected)
    assert float(ours.get_metrics_result()["iou"]) == pytest.approx(expected["iou"][-1])
