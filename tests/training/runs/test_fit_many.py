"""Runs that train side by side end as each would alone."""

import os
import random
import signal
import threading

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from tests import rehearsal
from tests.support import DEVICES, FEATURES, assert_same_weights, mlp, regression
from tfdist.data.batch import Batch
from tfdist.data.resident import SharedTables

X, Y = regression(70)
SHORT = {"x": X, "y": Y, "batch_size": 16, "verbose": 0}


class Jitter(keras.callbacks.Callback):
    """Draws from both global generators."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.01 * (random.random() + np.random.rand())


def varied_runs():
    stopping = keras.callbacks.EarlyStopping(min_delta=9, patience=1, restore_best_weights=True)
    with_dropout = [layers.Dropout(0.3, seed=1), layers.BatchNormalization()]
    return [
        {"model": mlp(), "seed": 1, "callbacks": [Jitter()]},
        {"model": mlp(*with_dropout, optimizer="adam"), "seed": 2},
        {"model": mlp(), "seed": 3, "callbacks": [stopping], "validation_split": 0.2},
        {"model": mlp(), "seed": 4, "callbacks": [Jitter()], "x": X[:50], "y": Y[:50]},
    ]


def test_each_run_ends_as_it_would_alone():
    together, alone = varied_runs(), varied_runs()
    before = random.getstate(), np.random.get_state()[1].tolist()
    histories = tfdist.fit_many(together, epochs=4, **SHORT)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert len({each.plan.devices for each in histories}) == min(DEVICES, 4)
    assert [len(each.epoch) for each in histories] == [4, 4, 2, 4]
    for run, single, history in zip(together, alone, histories, strict=True):
        keras.utils.set_random_seed(single["seed"])
        expected = tfdist.fit(**SHORT | single, epochs=4, strategy="single")
        assert history.history == expected.history
        assert_same_weights(run["model"], single["model"], 0)
    # An ensemble computes with them all at once.
    assert sum(run["model"](X) for run in together).shape == Y.shape


def test_each_core_of_a_tpu_takes_a_run(monkeypatch):
    rehearsal.jax_tpu(monkeypatch)
    runs, stock = [{"model": mlp()}, {"model": mlp()}], mlp()
    histories = tfdist.fit_many(runs, shuffle=False, **SHORT)
    stock.fit(shuffle=False, **SHORT)
    assert [each.plan.devices for each in histories] == [("TPU:0",), ("TPU:1",)]
    for run in runs:
        assert_same_weights(run["model"], stock)


def test_runs_may_share_frozen_layers():
    normalization, frozen = layers.Normalization(), layers.Dense(FEATURES, trainable=False)
    normalization.adapt(X)

    def build():
        last = layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((FEATURES,)), normalization, frozen, last])
        model.compile("sgd", "mse")
        return model

    runs, stock = [{"model": build()} for _ in range(3)], build()
    tfdist.fit_many(runs, epochs=3, shuffle=False, **SHORT)
    stock.fit(epochs=3, shuffle=False, **SHORT)
    for run in runs:
        assert_same_weights(run["model"], stock)


def test_a_shared_layer_cannot_be_unfrozen():
    base = layers.Dense(3, trainable=False)

    class Unfreeze(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            base.trainable = True
            self.model.compile("sgd", "mse")

    runs = [{"model": mlp(base), "callbacks": [Unfreeze()]} for _ in "ab"]
    before = base.kernel.numpy()
    with pytest.raises(tfdist.RunsFailed, match="has been unfrozen, but other runs share it"):
        tfdist.fit_many(runs, epochs=2, **SHORT)
    np.testing.assert_array_equal(base.kernel.numpy(), before)


def test_resume_from_starts_a_run_that_had_not_saved_yet(tmp_path):
    tfdist.fit_many([{"model": mlp()}], checkpoint_dir=tmp_path, **SHORT)
    (tmp_path / "run-1").mkdir()
    runs = [{"model": mlp()} for _ in "abc"]
    histories = tfdist.fit_many(runs, resume_from=tmp_path, epochs=2, **SHORT)
    assert [each.epoch for each in histories] == [[0, 1]] * 3


def test_a_failed_run_is_named_and_the_others_are_kept(capsys):
    runs = [{"model": mlp()}, {"model": mlp(), "x": X[:, :2]}, {"model": mlp()}]
    with pytest.raises(
        tfdist.RunsFailed, match=r"1 of 3 runs failed.*\nRun 1: InputError"
    ) as caught:
        tfdist.fit_many(runs, **SHORT | {"verbose": 2})
    assert list(caught.value.errors) == [1]
    assert [each and each.epoch for each in caught.value.histories] == [[0], None, [0]]
    lines = sorted(capsys.readouterr().out.splitlines())
    assert [line[:17] for line in lines] == [
        "Run 0 - epoch 1/1",
        "Run 1 - failed wi",
        "Run 2 - epoch 1/1",
        "tfdist: 3 runs, 3",
    ]


def sharing(what):
    if what == "model":
        return [{"model": mlp()}] * 2
    if what == "optimizer":
        optimizer = keras.optimizers.Adam()
        return [{"model": mlp(optimizer=optimizer)} for _ in "ab"]
    if what == "variable":
        layer = layers.Dense(3)
        return [{"model": mlp(layer)} for _ in "ab"]
    if what == "layer":
        unbuilt = layers.Dense(1)
        models = [keras.Sequential([unbuilt]) for _ in "ab"]
        return [{"model": model.compile("sgd", "mse") or model} for model in models]
    if what == "path":
        return [
            {"model": mlp(), "callbacks": [keras.callbacks.BackupAndRestore("b")]} for _ in "ab"
        ]
    if what == "metric":
        metric = keras.metrics.MeanAbsoluteError()
        return [{"model": mlp(metrics=[metric])} for _ in "ab"]
    shared = {
        "EarlyStopping": {"callbacks": [keras.callbacks.EarlyStopping()]},
        "generator": {"x": ((X, Y) for _ in "ab"), "y": None},
        "checkpoint_dir": {"checkpoint_dir": "unused"},
    }
    return [{"model": mlp()} | shared[what] for _ in "ab"]


@pytest.mark.parametrize(
    "what",
    [
        "model",
        "optimizer",
        "variable",
        "layer",
        "path",
        "metric",
        "EarlyStopping",
        "generator",
        "checkpoint_dir",
    ],
)
def test_runs_that_would_disturb_one_another_are_refused(what):
    with pytest.raises(tfdist.TfdistError, match=f"Runs 0 and 1 share (one|the) {what}"):
        tfdist.fit_many(sharing(what), **SHORT)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: mlp(), "list of dicts"),
        (lambda: {}, 'Run 0: It has no "model"'),
        (lambda: {"model": mlp(), "epoch": 2}, 'Did you mean "epochs"'),
        (lambda: {"model": mlp(), "strategy": "mirrored"}, "leave out strategy"),
    ],
)
def test_bad_runs_are_refused_before_any_starts(run, message):
    with pytest.raises(tfdist.TfdistError, match=message):
        tfdist.fit_many([run()], **SHORT)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_stopped_call_goes_on_where_each_run_stood(number, raised, tmp_path):
    epochs_begun = []

    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            epochs_begun.append(epoch)
            if len(epochs_begun) == 5:
                os.kill(os.getpid(), number)
                threading.Event().wait(0.3)

    def train(**arguments):
        runs = [{"model": mlp(), "seed": seed, "callbacks": [Stop()]} for seed in range(3)]
        return runs, tfdist.fit_many(runs, epochs=4, max_parallel=2, **SHORT, **arguments)

    with pytest.raises(raised):
        train(checkpoint_dir=tmp_path)
    assert len(epochs_begun) < 8
    assert not [each for each in threading.enumerate() if each.name.startswith("tfdist-run")]
    resumed, histories = train(checkpoint_dir=tmp_path)
    assert len(epochs_begun) <= 12 + 2  # the two epochs that were under way begin again
    whole, expected = train()
    assert [each.history for each in histories] == [each.history for each in expected]
    for first, second in zip(resumed, whole, strict=True):
        assert_same_weights(first["model"], second["model"], 0)


def test_equal_arrays_are_held_once_on_each_device():
    tables = SharedTables()
    first = tables.place("GPU:0", np.array, Batch(X, Y))
    second = tables.place("GPU:0", np.array, Batch(X.copy(), Y + 1))
    assert second.x is first.x and second.y is not first.y
    assert tables.place("GPU:1", np.array, Batch(X)).x is not first.x
