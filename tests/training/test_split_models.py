"""A model that is split over the devices: what each one holds, and that it stays the user's."""

import keras
import numpy as np
import pytest
from keras import layers

import tfdist
from benchmarks.buffers import fullest_share, state_by_device
from tests.support import ON_TENSORFLOW, assert_same_weights, quick_mlp, regression

X, Y = regression(16)
QUIET = {"batch_size": 8, "verbose": 0}
DEVICES = 3 if ON_TENSORFLOW else 8
SPLITS = ["sharded", "pipeline"] if ON_TENSORFLOW else ["sharded"]


def deep(width=128, depth=4):
    keras.utils.set_random_seed(0)
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    return quick_mlp(*(layers.Dense(width, "tanh") for _ in range(depth)), optimizer=optimizer)


@pytest.mark.parametrize("strategy", SPLITS)
def test_no_device_ever_holds_more_than_its_share(strategy, tmp_path):
    shares = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: shares.append(fullest_share(model))
    )
    with tfdist.lazy():
        model = deep(width=131)  # which divides by no number of devices
    arguments = {"strategy": strategy, "shuffle": False, "checkpoint_dir": tmp_path, **QUIET}
    tfdist.fit(model, X, Y, validation_data=(X, Y), callbacks=[watch], **arguments)
    model.save(tmp_path / "model.keras")
    shares.append(fullest_share(model))
    with tfdist.lazy():
        model = deep(width=131)
    tfdist.fit(model, X, Y, epochs=2, validation_data=(X, Y), callbacks=[watch], **arguments)
    predictions = tfdist.predict(model, X, **QUIET)  # "auto" leaves a split model so
    shares.append(fullest_share(model))

    # A mesh gives each device a whole copy of the small arrays, and JAX's tests have eight.
    assert len(shares) == 4 and max(shares) <= (1.15 if ON_TENSORFLOW else 1.35) / DEVICES
    stock = deep(width=131)
    stock.fit(X, Y, epochs=2, shuffle=False, **QUIET)
    assert_same_weights(model, stock)
    np.testing.assert_allclose(predictions, stock.predict(X, **QUIET), atol=1e-5)


@pytest.mark.parametrize("strategy", SPLITS)
def test_keras_and_other_strategies_take_turns_with_a_split(strategy):
    stock, ours = deep(depth=2), deep(depth=2)
    front = keras.Model(ours.inputs[0], ours.layers[1].output)  # shares weights, and has a trace
    front.predict(X, **QUIET)
    for name in (None, strategy, None, "mirrored", strategy, "single"):
        stock.fit(X, Y, shuffle=False, **QUIET)
        if name:
            tfdist.fit(ours, X, Y, shuffle=False, strategy=name, **QUIET)
        else:
            ours.fit(X, Y, shuffle=False, **QUIET)
        assert_same_weights(ours, stock)
    assert len(state_by_device(ours)) == 1
    expected = stock.layers[1](stock.layers[0](X))
    np.testing.assert_allclose(front.predict(X, **QUIET), expected, atol=1e-5)


@pytest.mark.parametrize("order", [("sharded", "single"), ("single", "sharded")])
def test_a_model_stays_usable_when_one_that_shares_its_layers_is_laid_out_otherwise(order):
    def outcome(fit):
        base = deep(depth=2)
        head = keras.Model(base.inputs[0], layers.Dense(1)(base.layers[-2].output))
        head.compile("sgd", "mse")
        for model, strategy in zip((base, head), order, strict=True):
            fit(model, strategy)
        base.fit(X, Y, shuffle=False, **QUIET)
        return base.predict(X, **QUIET)

    found = outcome(
        lambda model, name: tfdist.fit(model, X, Y, shuffle=False, strategy=name, **QUIET)
    )
    expected = outcome(lambda model, _: model.fit(X, Y, shuffle=False, **QUIET))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_callback_may_score_a_split_model_on_one_device():
    stock, ours = deep(depth=2), deep(depth=2)
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: tfdist.predict(ours, X, strategy="single", **QUIET)
    )
    arguments = {"epochs": 2, "shuffle": False, **QUIET}
    tfdist.fit(ours, X, Y, callbacks=[score], strategy="sharded", **arguments)
    stock.fit(X, Y, **arguments)
    assert_same_weights(ours, stock)


def test_auto_splits_only_a_model_that_does_not_fit(monkeypatch):
    def fit(memory):
        monkeypatch.setenv("TFDIST_DEVICE_MEMORY", memory)
        with tfdist.lazy():
            model = deep(width=256, depth=7)  # 1.6 MB of weights
        try:
            return tfdist.fit(model, X, Y, **QUIET).plan.strategy
        except tfdist.TfdistError as error:
            assert sum(state_by_device(model).values()) < 30_000, "it was allocated"
            return str(error)

    assert fit("8MB") == "mirrored"
    assert fit("3.6MB") in SPLITS
    assert "[model-too-large]" in fit("300kB")  # less than a device's part of the variables


@pytest.mark.parametrize("strategy", SPLITS)
def test_a_second_call_on_a_split_model_compiles_nothing(strategy, monkeypatch):
    model = deep(depth=2)
    tfdist.fit(model, X, Y, strategy=strategy, **QUIET)
    monkeypatch.setattr(layers.Dense, "call", lambda *_, **__: pytest.fail("traced again"))
    tfdist.fit(model, X, Y, strategy=strategy, **QUIET)
