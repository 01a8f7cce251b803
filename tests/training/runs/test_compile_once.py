"""Models share a compilation exactly when their programs are the same."""

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from tests.support import FEATURES, ON_TENSORFLOW, assert_same_weights, mlp, regression

X, Y = regression(130)
STRATEGIES = ["single", "mesh", *["mirrored"] * ON_TENSORFLOW]


@pytest.fixture
def compilations(monkeypatch):
    """Grows with each function that is handed to TensorFlow, or program that JAX compiles."""
    import jax

    seen = []

    def count(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.append(name) or stock(*given))

    count(jax.stages.Lowered, "compile")
    if ON_TENSORFLOW:
        from tfdist.engines.tf.executables import _Function

        count(_Function, "__init__")
    return seen


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_another_rate_and_other_rows_compile_nothing(strategy, compilations):
    def train(rate, rows):
        model, stock = (
            mlp(layers.LeakyReLU(0.13), optimizer=keras.optimizers.Adam(rate)) for _ in "ab"
        )
        arguments = {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}
        tfdist.fit(model, X[:rows], Y[:rows], strategy=strategy, **arguments)
        stock.fit(X[:rows], Y[:rows], **arguments)
        assert_same_weights(model, stock)

    train(1e-3, 128)
    assert compilations
    compilations.clear()
    train(2e-3, 130)
    assert compilations == []


def picking(column, scale):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((FEATURES,)) for _ in "ab"]
    picked = layers.Lambda(lambda both: both[column] * scale, (FEATURES,))(inputs)
    model = keras.Model(inputs, layers.Dense(1)(picked))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_programs_that_differ_in_a_constant_or_an_input_are_kept_apart(strategy):
    x, constant = [X[:8], X[8:16]], np.ones(FEATURES, "float32")
    for column, scale in [
        (0, constant),
        (1, constant),
        (1, constant + np.eye(FEATURES)[3].astype("f")),
    ]:
        model, stock = picking(column, scale), picking(column, scale)
        tfdist.fit(model, x, Y[:8], shuffle=False, verbose=0, strategy=strategy)
        stock.fit(x, Y[:8], shuffle=False, verbose=0)
        assert_same_weights(model, stock)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="only TensorFlow's ops keep their own state")
def test_a_second_model_does_not_go_on_with_the_first_ones_random_draws():
    import tensorflow as tf

    def train():
        model = mlp(layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1), (8,)))
        tfdist.fit(model, X, Y, shuffle=False, verbose=0, strategy="single")
        return model

    assert_same_weights(train(), train(), 0)
