"""What is particular to the JAX engine. The parity suite has the rest."""

import gc
import itertools
import os
import signal
import weakref

import jax
import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import tfdist
from tests import rehearsal
from tests.parity import models
from tests.parity.oracle import Batches
from tests.support import FEATURES, assert_same_logs, assert_same_weights, mlp, regression
from tfdist.engines.mesh.programs import Programs

X, Y = regression(37)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 37, 8)]
QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


@pytest.fixture
def programs(monkeypatch):
    """The executables that have run."""
    found, find = [], Programs.find

    def record(*arguments):
        program = find(*arguments)
        found.extend([program] * (program not in found))
        return program

    monkeypatch.setattr(Programs, "find", record)
    return found


def test_an_epoch_is_one_loop_that_donates_its_state_and_a_second_call_compiles_nothing(programs):
    model = mlp(optimizer="adam")
    before = model.weights[0].value
    for _ in range(2):
        tfdist.fit(model, X, Y, strategy="single", **QUIET)
    assert before.is_deleted()
    assert len(programs) == 2
    assert " while(" in programs[0].as_text()


@pytest.mark.parametrize(("rows", "share"), [(48, 6), (50, 7)])
def test_each_device_works_on_its_share_of_even_and_uneven_batches(programs, rows, share):
    model = mlp(layers.Dense(11))
    tfdist.fit(model, *regression(rows), batch_size=rows, verbose=0)
    text = programs[0].as_text()
    assert f"f32[{share},11]" in text and f"f32[{rows},11]" not in text
    assert "all-reduce" in text
    assert {len(variable.value.devices()) for variable in model.variables} == {1}


def test_convolutions_on_a_cpu_stay_out_of_the_loop(programs):
    tfdist.fit(models.convolutional(), np.ones((16, 6, 6, 2)), Y[:16], strategy="single", **QUIET)
    assert [" while(" in program.as_text() for program in programs] == [False]


def test_jit_compile_off_is_obeyed_unless_a_strategy_asks_for_xla_by_name():
    with pytest.warns(tfdist.TfdistWarning, match="runs on one device.*jit_compile off"):
        plan = tfdist.fit(mlp(jit_compile=False), X, Y, **QUIET).plan
    assert (plan.xla, plan.replicas) == (False, 1)
    assert tfdist.fit(mlp(jit_compile=False), X, Y, strategy="mesh", **QUIET).plan.xla


@pytest.mark.parametrize(
    ("middle", "barriers"),
    [
        (keras.ops.softmax, False),
        (lambda x: x - keras.ops.logsumexp(x, axis=1, keepdims=True), False),
        (lambda x: x - keras.ops.min(x, axis=1, keepdims=True), True),
    ],
)
def test_only_a_gradient_through_an_extreme_gets_a_barrier(programs, middle, barriers):
    model = mlp(layers.Lambda(middle), outputs=3, loss="sparse_categorical_crossentropy")
    tfdist.fit(model, X[:32], np.arange(32) % 3, strategy="single", **QUIET)
    text = programs[0].as_text()
    assert (" opt-barrier(" in text) == barriers
    assert "kind=kLoop, calls=%fused_computation" in text


@pytest.mark.parametrize("strategy", ["single", "mirrored"])
def test_a_compiled_gradient_through_a_max_is_that_of_eager_keras(strategy):
    def build():
        keras.utils.set_random_seed(0)
        return models.max_pooled()

    x = np.random.default_rng(0).normal(size=(32, 16, 3)).astype("float32")
    stock, ours = build(), build()
    ours.jit_compile = True
    stock.fit(x, Y[:32], epochs=2, **QUIET)
    assert tfdist.fit(ours, x, Y[:32], epochs=2, strategy=strategy, **QUIET).plan.xla
    assert_same_weights(ours, stock)


def test_image_augmentation_is_compiled_and_split():
    def build():
        keras.utils.set_random_seed(0)
        stack = [layers.RandomRotation(0.1), layers.RandomZoom(0.1), layers.RandomShear(0.1, 0.1)]
        stack += [layers.RandomTranslation(0.1, 0.1), layers.RandomPerspective(scale=0.1)]
        stack += [layers.Flatten(), layers.Dense(1)]
        return models.compiled(keras.Sequential([keras.Input((6, 6, 1)), *stack]), "sgd", "mse")

    images = np.random.default_rng(0).random((16, 6, 6, 1), "float32")
    stock, ours = build(), build()
    stock.fit(images, Y[:16], **QUIET)
    plan = tfdist.fit(ours, images, Y[:16], strategy="mirrored", **QUIET).plan
    assert plan.xla and plan.replicas == 8
    assert tfdist.fit(build(), images, Y[:16], epochs=0, strategy="single", **QUIET).plan.xla
    assert_same_weights(ours, stock)


def test_a_callback_that_freezes_a_layer_must_compile_again():
    def fit(compiles):
        def freeze(*_):
            model.layers[1].trainable = False
            if compiles:
                model.compile("sgd", "mse")

        model = mlp(layers.Dense(8), layers.Dense(8))
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=freeze)]
        validation = {"validation_data": (X, Y), "validation_freq": 2}
        history = tfdist.fit(model, X, Y, epochs=2, callbacks=callbacks, **validation, **QUIET)
        return history.history["val_loss"], model.evaluate(X, Y, verbose=0)

    with pytest.raises(tfdist.TfdistError, match=r"`trainable` was changed.*model\.compile"):
        fit(compiles=False)
    logged, actual = fit(compiles=True)
    assert logged == [pytest.approx(actual, abs=1e-5)]


def test_ctrl_c_during_a_run_loses_no_donated_state(monkeypatch):
    def interrupted(*arguments):
        program = find(*arguments)

        def run(*arguments):
            results = program(*arguments)
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(1000):  # Python handles a signal between two instructions
                pass
            return results

        run.memory_analysis = program.memory_analysis
        return run

    find, stock, ours = Programs.find, mlp(optimizer="adam"), mlp(optimizer="adam")
    monkeypatch.setattr(Programs, "find", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tfdist.fit(ours, X, Y, **QUIET)
    stock.fit(X[:8], Y[:8], **QUIET)
    assert_same_weights(ours, stock)


def test_variables_that_share_a_buffer_can_be_trained():
    def build():
        keras.utils.set_random_seed(0)
        model = mlp(layers.Dense(8))
        model.layers[1].bias.assign(model.layers[0].bias.value)
        return model

    stock, ours = build(), build()
    stock.set_weights(stock.get_weights())
    stock.fit(X, Y, **QUIET)
    tfdist.fit(ours, X, Y, strategy="single", **QUIET)
    assert_same_weights(ours, stock)


def test_a_callback_may_run_keras_on_the_model():
    def trained(fit):
        model, seen = mlp(), []

        def look(*_):
            seen.append(model.predict(X[:3], verbose=0))

        fit(model, X, Y, epochs=2, callbacks=[keras.callbacks.LambdaCallback(look, look)], **QUIET)
        return seen

    np.testing.assert_allclose(trained(tfdist.fit), trained(keras.Model.fit), atol=1e-6)


def test_a_trained_model_is_freed():
    model = mlp(layers.BatchNormalization())
    tfdist.fit(model, X, Y, validation_split=0.2, **QUIET)
    references = [weakref.ref(model), weakref.ref(model.weights[0].value)]
    del model
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


SOURCES = {
    "JAX arrays": lambda: {"x": jax.numpy.array(X), "y": jax.numpy.array(Y)},
    "a SciPy matrix": lambda: {"x": scipy.sparse.coo_matrix(X), "y": Y},
    "a PyDataset": lambda: {"x": Batches(BATCHES)},
    "a generator": lambda: {"x": itertools.cycle(BATCHES), "steps_per_epoch": 5},
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_data_gives_the_same_model(name):
    stock, ours = mlp(), mlp()
    stock.fit(X, Y, epochs=2, **QUIET)
    tfdist.fit(ours, **SOURCES[name](), epochs=2, **QUIET)
    assert_same_weights(ours, stock)


def test_ever_new_lengths_are_warned_of():
    batches = ((np.ones((2, length), "int32"),) * 2 for length in range(1, 14))
    with pytest.warns(tfdist.TfdistWarning, match="varying-shapes"):
        tfdist.evaluate(models.tagger(), batches, verbose=0, strategy="single")


class OwnStep(keras.Sequential):
    def train_step(self, state, data):
        logs, state = super().train_step(state, (data[0], -data[1]))
        return {"own": logs["loss"], "largest": data[1].max()}, state


class TensorFlowStep(keras.Sequential):
    def train_step(self, data):
        raise AssertionError("it must not be called")


def of_class(kind):
    keras.utils.set_random_seed(0)
    return models.compiled(kind([keras.Input((FEATURES,)), layers.Dense(1)]), "adam", "mse")


def test_an_own_step_is_split_too():
    stock, ours = of_class(OwnStep), of_class(OwnStep)
    expected = stock.fit(X, Y, epochs=2, **QUIET)
    found = tfdist.fit(ours, X, Y, epochs=2, **QUIET)
    assert (found.plan.replicas, found.plan.split_share) == (8, 1)
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)


def test_a_step_written_for_tensorflow_is_refused():
    with pytest.raises(tfdist.TfdistError, match=r"written for TensorFlow.*self, state, data"):
        tfdist.fit(of_class(TensorFlowStep), X, Y)


def test_a_metric_that_a_layer_updates_is_refused_by_name():
    with pytest.raises(tfdist.TfdistError, match='updates the metric "energy"'):
        tfdist.fit(mlp(models.Penalty(tracks=True)), X, Y)


@pytest.mark.filterwarnings("error::tfdist.TfdistWarning")
def test_a_model_that_mixes_its_rows_is_split_and_the_same():
    stock, ours = (mlp(layers.Lambda(lambda x: x - x.mean(axis=0))) for _ in range(2))
    stock.fit(X, Y, **QUIET)
    assert tfdist.fit(ours, X, Y, **QUIET).plan.replicas == 8
    assert_same_weights(ours, stock)


def test_an_eager_model_trains_on_one_device_with_a_warning():
    stock, ours = mlp(), mlp(run_eagerly=True)
    stock.fit(X, Y, **QUIET)
    with pytest.warns(tfdist.TfdistWarning, match="not on 8, because the model runs eagerly"):
        assert not tfdist.fit(ours, X, Y, **QUIET).plan.xla
    assert_same_weights(ours, stock)


def test_a_model_under_keras_own_data_parallel_trains_on_any_number_of_rows():
    stock = mlp(optimizer="adam")
    stock.fit(X, Y, **QUIET)
    stock.fit(X[:32], Y[:32], **QUIET)
    with keras.distribution.DataParallel().scope():
        ours = mlp(optimizer="adam")
        assert tfdist.fit(ours, X, Y, **QUIET).plan.strategy == "mirrored"
        assert len(ours.weights[0].value.devices()) == 8
        ours.fit(X[:32], Y[:32], **QUIET)
    assert_same_weights(ours, stock)


def test_auto_takes_a_tpu_and_warns_of_float16_there(monkeypatch):
    rehearsal.jax_tpu(monkeypatch)
    with pytest.warns(tfdist.TfdistWarning, match='"half".*mixed_bfloat16'):
        model = mlp(layers.Dense(2, dtype="mixed_float16", name="half"))
        plan = tfdist.fit(model, X, Y, **QUIET).plan
    assert str(plan).startswith("tfdist: tpu on TPU:0 to TPU:7 (jax, XLA on): found 8 TPU cores")


def test_a_sharded_step_holds_only_a_few_weights_whole_at_a_time(programs):
    model = mlp(*(layers.Dense(256, "tanh") for _ in range(24)), optimizer="adam")
    tfdist.fit(model, X[:8], Y[:8], strategy="sharded", **QUIET)
    assert programs[0].memory_analysis().temp_size_in_bytes < 4 * model.count_params() / 2
