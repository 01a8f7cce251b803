"""What a callback changes shows exactly when it does under `model.fit` on the same backend."""

import math
import threading
from types import SimpleNamespace

import keras
import numpy as np
import pandas as pd
import pytest
from keras.callbacks import LambdaCallback

import tfdist
from tests.support import ON_TENSORFLOW, assert_same_weights, quick_mlp, regression
from tfdist.data import prefetch

X, Y = regression(37)
RUN = {"epochs": 3, "shuffle": False, "verbose": 0}
on_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="Keras does this on TensorFlow only")


class Scale(keras.layers.Layer):
    factor = 1.0

    def call(self, x):
        return self.factor * x


def same_under_both(script, strategy="single"):
    """`script(fit)` returns a model and whatever else must be equal."""
    stock, *expected = script(keras.Model.fit)
    ours, *found = script(lambda *given, **named: tfdist.fit(*given, strategy=strategy, **named))
    assert found == expected
    assert_same_weights(ours, stock)


@pytest.mark.parametrize(
    ("hook", "kind", "arguments"),
    [
        ("on_train_begin", np.float32, {}),
        ("on_epoch_end", np.float64, {}),
        ("on_epoch_end", np.float32, {"steps_per_epoch": 2}),
        ("on_epoch_end", np.float64, {"validation_split": 0.2}),
        ("on_epoch_end", pd.DataFrame, {}),
        ("on_train_batch_begin", np.float32, {}),
        ("on_train_batch_end", np.float64, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_an_array_that_is_changed_in_place(hook, kind, arguments):
    def script(fit):
        model, y = quick_mlp(), kind(Y.copy())

        def shrink(*_, **__):
            if fit is keras.Model.fit and not ON_TENSORFLOW:
                import jax

                # Keras's last step may still be running, and reads an aligned array in place.
                jax.block_until_ready(jax.live_arrays())
            y[0 if kind is pd.DataFrame else ...] *= 0.8

        callbacks = [LambdaCallback(**{hook: shrink})]
        fit(model, X, y, batch_size=8, callbacks=callbacks, **RUN, **arguments)
        return (model,)

    same_under_both(script)


@on_tensorflow
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
def test_a_variable_that_the_dataset_reads(hook):
    import tensorflow as tf

    def script(fit):
        model, strength = quick_mlp(), tf.Variable(0.0)
        batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
        options = tf.data.Options()
        options.autotune.enabled = False  # or TensorFlow itself reads ahead
        dataset = batches.map(lambda x, y: (strength * x, y)).with_options(options)
        grow = LambdaCallback(**{hook: lambda *_, **__: strength.assign_add(0.05)})
        fit(model, dataset, callbacks=[grow], **RUN)
        return (model,)

    same_under_both(script)


def test_a_generator_is_not_read_before_a_batch_callback_has_run():
    events = []

    def batches():
        for index in range(4):
            events.append(f"read {index}")
            yield X[:8], Y[:8]

    note = LambdaCallback(on_train_batch_begin=lambda batch, logs: events.append(f"begin {batch}"))
    tfdist.fit(quick_mlp(), batches(), steps_per_epoch=3, callbacks=[note], strategy="single")
    assert events == ["read 0", "begin 0", "begin 1", "read 1", "begin 2", "read 2"]


@on_tensorflow
@pytest.mark.parametrize("strategy", ["mirrored", "mesh"])
def test_changes_before_the_first_step_are_traced_and_build_the_optimizer(strategy):
    def script(fit):
        model = quick_mlp(Scale(), optimizer="adam")
        model.supports_jit, model.layers[0].trainable = strategy == "mesh", False

        def change(epoch, logs):
            model.layers[0].trainable, model.layers[1].factor = True, 0.5 + epoch

        fit(model, X[:36], Y[:36], 12, callbacks=[LambdaCallback(on_epoch_begin=change)], **RUN)
        return model, [variable.shape for variable in model.optimizer.variables]

    same_under_both(script, strategy)


def test_a_function_that_is_set_to_none_is_traced_again_and_only_then():
    def script(fit):
        model = quick_mlp(Scale())
        for factor, function in (1.0, None), (0.1, "kept"), (0.5, None):
            model.layers[1].factor = factor
            model.train_function = function and model.train_function
            fit(model, X, Y, 37, **RUN)
        return (model,)

    same_under_both(script)


@pytest.mark.filterwarnings("ignore:The train step runs")
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
def test_a_compile_that_turns_eager_keeps_each_batch_one_update(hook):
    def script(fit):
        model = quick_mlp(Scale())

        def change(index, logs):
            if index == 1 and not model.run_eagerly:
                model.compile(model.optimizer, "mse", run_eagerly=True)
                model.make_train_function()
            model.layers[1].factor *= 0.9

        callbacks = [LambdaCallback(**{hook: change})]
        fit(model, X[:36], Y[:36], 12, steps_per_epoch=2, callbacks=callbacks, **RUN)
        return model, int(model.optimizer.iterations)

    with pytest.warns(UserWarning, match="ran out of data"):
        same_under_both(script, "mirrored")


@pytest.mark.parametrize("arguments", [{}, {"steps_per_epoch": 3, "epochs": 1}])
def test_batch_hooks_are_called_once_an_execution(arguments):
    def script(fit):
        model, calls = quick_mlp(steps_per_execution=2), []
        hooks = {
            f"on_{mode}_batch_{edge}": lambda batch, logs, name=mode + edge: calls.append(
                (name, batch)
            )
            for mode in ("train", "test")
            for edge in ("begin", "end")
        }
        callbacks = [LambdaCallback(**hooks)]
        fit(model, X, Y, 8, validation_data=(X, Y), callbacks=callbacks, **RUN | arguments)
        return model, calls

    same_under_both(script)


def test_an_executions_predictions_reach_a_callback_together():
    rows = []
    note = LambdaCallback(on_predict_batch_end=lambda _, logs: rows.append(len(logs["outputs"])))
    tfdist.predict(quick_mlp(steps_per_execution=3), X, 8, 0, callbacks=[note], strategy="single")
    assert rows == [24, 13]


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_a_model_with_nothing_to_train_logs_its_loss():
    model = quick_mlp()
    model.trainable = False
    history = tfdist.fit(model, X, Y, 37, verbose=0, strategy="single").history
    assert history["loss"] == pytest.approx([np.mean((np.asarray(model(X)) - Y) ** 2)], rel=1e-5)


def test_a_log_of_one_value_keeps_its_shape():
    model = quick_mlp(metrics=[keras.metrics.F1Score(threshold=0.5)])
    history = tfdist.fit(model, X, np.float32(Y > 0), 37, verbose=0, strategy="single").history
    assert np.shape(history["f1_score"][0]) == (1,)
    assert type(history["loss"][0]) is float


def test_a_time_limit_saves_while_the_loader_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "_LONG_WAIT_SECONDS", 0.05)
    blocked, released = threading.Event(), threading.Event()
    # The limit passes just as the loader blocks.
    monkeypatch.setattr(
        "tfdist.training.checkpoints.checkpointer.time",
        SimpleNamespace(monotonic=lambda: math.inf if blocked.is_set() else 0),
    )

    def batches():
        yield from [(X, Y)] * 2
        blocked.set()
        released.wait()

    each_batch = LambdaCallback(on_train_batch_end=lambda *_, **__: None)
    with pytest.warns(tfdist.TfdistWarning, match="time_limit after step 2 of epoch 1"):
        tfdist.fit(
            quick_mlp(),
            batches(),
            steps_per_epoch=9,
            callbacks=[each_batch],
            strategy="single",
            checkpoint_dir=tmp_path,
            time_limit=1000,
        )
    released.set()
    assert list(tmp_path.glob("*.tfdist"))
