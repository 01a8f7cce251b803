"""A model's own `fit`, `evaluate` or `predict` is honoured or refused, never skipped."""

import keras
import numpy as np
import pytest

import tfdist
from tests.support import FEATURES, ON_TENSORFLOW, assert_same_weights, regression

X, Y = regression(32)
RUN = {"shuffle": False, "verbose": 0}


def build(kind):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((FEATURES,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.supports_jit = not ON_TENSORFLOW
    return model


class Scaling(keras.Sequential):
    def fit(self, x, y, divisor=2, epochs=3, **others):
        return super().fit(x / divisor, y, epochs=epochs, **others)

    def evaluate(self, x=None, y=None, **others):
        return keras.Model.evaluate(self, x / 2, y, **others) | {"rows": len(x)}

    def predict(self, x, **others):
        return super().predict(x / 2, **others) + 1


def test_overrides_run_and_tfdist_takes_the_place_of_keras_inside_them():
    stock, ours, methods = build(Scaling), build(Scaling), dict(vars(keras.Model))
    expected = stock.fit(X, Y, divisor=4, validation_split=0.25, **RUN).history
    found = tfdist.fit(ours, X, Y, divisor=4, validation_split=0.25, strategy="single", **RUN)
    assert found.plan.strategy == "single"
    assert found.history["val_rows"] == [8, 8, 8]
    assert found.history["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)
    assert_same_weights(ours, stock)
    predictions = tfdist.predict(ours, X, verbose=0, strategy="single")
    np.testing.assert_allclose(predictions, np.asarray(stock(X / 2)) + 1, atol=1e-5)
    assert dict(vars(keras.Model)) == methods


def test_an_override_may_call_tfdist_itself():
    class Own(keras.Sequential):
        def fit(self, x, y):
            return tfdist.fit(self, x / 2, y, **RUN)

    stock, ours = build(keras.Sequential), build(Own)
    stock.fit(X / 2, Y, epochs=2, **RUN)
    assert tfdist.fit(ours, X, Y, strategy="single").plan.strategy == "single"
    ours.fit(X, Y)
    assert_same_weights(ours, stock)


def test_check_sees_the_data_that_the_override_passes_on_and_trains_nothing():
    class Narrowing(keras.Sequential):
        def fit(self, x, y):
            return super().fit(x[:, 1:], y)

    model = build(Narrowing)
    assert tfdist.check(model, np.hstack([Y, X]), Y, strategy="single").ok
    assert not tfdist.check(model, X, Y, strategy="single").ok
    assert_same_weights(model, build(Narrowing), 0)


def test_check_does_not_train_another_model_that_the_override_fits():
    inner = build(keras.Sequential)

    class Wrapper(keras.Sequential):
        def fit(self, x, y):
            return inner.fit(x, y)

    (finding,) = tfdist.check(build(Wrapper), X, Y, strategy="single").findings[-1:]
    assert "did not call `super().fit`" in finding.message
    assert_same_weights(inner, build(keras.Sequential), 0)


def test_an_override_with_a_loop_of_its_own_is_refused():
    class Looping(keras.Sequential):
        def fit(self, x, y):
            return self.train_on_batch(x, y)

    model = build(Looping)
    with pytest.raises(tfdist.TfdistError, match=r"overrides fit.*Looping.fit = keras.Model.fit"):
        tfdist.fit(model, X, Y)
    assert not tfdist.check(model, X, Y).ok
    assert_same_weights(model, build(Looping), 0)


def test_an_override_that_never_reaches_keras_is_reported():
    class Skipping(keras.Sequential):
        def predict(self, x):
            return super().predict(x) if len(x) > 100 else "too few"

    with pytest.warns(tfdist.TfdistWarning, match="without calling"):
        assert tfdist.predict(build(Skipping), X) == "too few"
