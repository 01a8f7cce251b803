"""What is traced and compiled, how often, and what happens where XLA cannot be used."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdist
from tests.parity.models import convolutional, tagger
from tests.support import assert_same_logs, assert_same_weights, mlp, quick_mlp, regression
from tfdist.engines.tf import steps
from tfdist.planning import tuning

X, Y = regression(37)
QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def _no_run_is_brief(monkeypatch):
    monkeypatch.setattr(tuning, "BRIEF_STEPS", 0)


@pytest.fixture
def compiled(monkeypatch):
    """The variants that have been compiled."""
    variants, compile_program = [], steps.compile_program

    def record(step, like, variant):
        variants.append(variant)
        return compile_program(step, like, variant)

    monkeypatch.setattr(steps, "compile_program", record)
    return variants


def test_the_default_path_is_one_xla_loop_and_a_second_call_compiles_nothing(compiled):
    model = mlp()
    for _ in range(2):
        assert tfdist.fit(model, X, Y, strategy="single", **QUIET).plan.xla
    assert [(v.order_rank, v.xla) for v in compiled] == [(2, "loop"), (0, None)]


def test_a_brief_call_does_without_xla_whatever_ran_before(compiled, monkeypatch):
    monkeypatch.setattr(tuning, "BRIEF_STEPS", 10)
    stock, ours = mlp(), mlp()
    plans = [
        tfdist.fit(ours, X, Y, epochs=n, strategy="single", **QUIET).plan for n in (1, 1, 2, 1)
    ]
    assert [plan.xla for plan in plans] == [False, False, True, False]
    assert "so few steps" in plans[0].reason and len(compiled) == 4  # two for each plan
    stock.fit(X, Y, epochs=5, **QUIET)
    assert_same_weights(ours, stock)
    assert tfdist.fit(mlp(layers.Dropout(0.5)), X, Y, strategy="single", **QUIET).plan.xla


def test_supports_jit_turns_xla_off_where_keras_makes_false_of_auto():
    def uses_xla(model):
        return tfdist.fit(model, X, Y, epochs=0, strategy="single", **QUIET).plan.xla

    model = mlp()
    assert model.jit_compile is False and uses_xla(model)
    model.supports_jit = False
    assert not uses_xla(model)


def test_compiling_the_model_again_is_seen():
    stock, ours = quick_mlp(), quick_mlp()
    for model, fit in [(stock, keras.Model.fit), (ours, tfdist.fit)]:
        fit(model, X, Y, **QUIET)
        model.layers[0].trainable = False
        model.compile("adam", "mae")
        fit(model, X, Y, **QUIET)
    assert_same_weights(ours, stock)


def test_a_trained_model_is_freed():
    model = quick_mlp(layers.BatchNormalization())
    tfdist.fit(model, X, Y, validation_split=0.2, **QUIET)
    references = [weakref.ref(model), weakref.ref(model.weights[0].value)]
    del model
    gc.collect()
    gc.collect()  # the traces go once the model has
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("strategy", ["single", "mirrored"])
def test_varying_lengths_compile_a_bounded_number_of_programs(compiled, strategy):
    random = np.random.default_rng(0)
    shapes = np.repeat(np.column_stack([random.integers(1, 7, 40), np.arange(2, 42)]), 2, axis=0)
    batches = [
        (random.integers(0, 12, shape), random.integers(0, 3, shape)) for shape in shapes[1:]
    ]
    spec = tf.TensorSpec((None, None), tf.int64)
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=(spec, spec))

    keras.utils.set_random_seed(0)
    stock = tagger("sgd")
    expected = stock.fit(dataset, shuffle=False, verbose=0)
    keras.utils.set_random_seed(0)
    ours = tagger("sgd")
    found = tfdist.fit(ours, dataset, verbose=0, strategy=strategy)

    assert len(compiled) <= 5
    assert sum(variant.xla is not None for variant in compiled) <= 1
    assert_same_weights(ours, stock)
    assert_same_logs(found.history, expected.history)
    predictions = tfdist.predict(ours, dataset.take(4), verbose=0, strategy=strategy)
    assert predictions.row_lengths().numpy().tolist() == [
        x.shape[1] for x, _ in batches[:4] for _ in x
    ]


def test_a_max_keeps_xla_off_on_a_cpu_only_if_a_gradient_passes_through_it():
    def plan(peak):
        model = mlp(layers.Lambda(lambda x: x - peak(tf.reduce_max(x, 1, keepdims=True))))
        return tfdist.fit(model, X, Y, strategy="single", **QUIET).plan

    assert "gradient of a max" in plan(tf.identity).reason
    assert plan(tf.stop_gradient).xla


def test_convolutions_on_a_cpu_get_xla_only_on_request_and_never_in_a_loop(compiled):
    images, model = np.ones((16, 6, 6, 2), "float32"), convolutional()
    plan = tfdist.fit(model, images, Y[:16], strategy="single", **QUIET).plan
    assert not plan.xla and "convolutions" in plan.reason
    model.jit_compile = True
    assert tfdist.fit(model, images, Y[:16], strategy="single", **QUIET).plan.xla
    assert [variant.xla for variant in compiled] == [None, "step"]


@pytest.mark.parametrize("strategy", ["single", "mirrored"])
def test_a_step_that_xla_cannot_compile_runs_without_and_says_so(strategy):
    def build(**arguments):
        @tf.custom_gradient
        def uncompilable_gradient(x):
            return tf.identity(x), lambda dy: dy + 0 * tf.strings.to_number(tf.as_string(dy))

        return mlp(layers.Lambda(uncompilable_gradient), **arguments)

    stock, ours = build(), build(jit_compile=True)
    expected = stock.fit(X, Y, **QUIET)
    with pytest.warns(tfdist.TfdistWarning, match="XLA cannot compile"):
        found = tfdist.fit(ours, X, Y, strategy=strategy, **QUIET)
    assert not found.plan.xla
    assert_same_logs(found.history, expected.history)
    assert_same_weights(ours, stock)


def test_a_models_assertions_are_not_compiled_away():
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 0.0, "too large")]):
            return tf.identity(x)

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        tfdist.fit(mlp(layers.Lambda(checked, (8,))), X, Y, strategy="single", **QUIET)


def test_a_callback_may_compile_the_model_again():
    class Recompile(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.compile("sgd", "mae")
            self.model.make_train_function()

    stock, ours = quick_mlp(), quick_mlp()
    stock.fit(X, Y, epochs=2, callbacks=[Recompile()], **QUIET)
    tfdist.fit(ours, X, Y, epochs=2, callbacks=[Recompile()], **QUIET)
    assert_same_weights(ours, stock)
