"""A step's fingerprint sees any change in what is computed, and nothing else."""

import re

import numpy as np
import pytest
from keras import layers, ops

import tfdist
from tests.support import quick_mlp, regression
from tfdist.data.batch import Batch
from tfdist.model.state import build_eagerly
from tfdist.training.checkpoints.fingerprint import program_difference, trace_program

X, Y = regression(8)


def traced(model):
    build_eagerly(model, "train", Batch(X, Y))
    return trace_program(model, Batch(X, Y))


def applying(function):
    return quick_mlp(layers.Lambda(function, output_shape=(8,)))


def frozen(index):
    model = quick_mlp(layers.Dense(8), layers.Dense(8))
    model.layers[index].trainable = False
    return model


def branching(factor):
    return applying(lambda h: ops.cond(ops.sum(h) > 0, lambda: h * factor, lambda: h))


RAMP = np.arange(8, dtype="float32")
CHANGES = {
    "a scalar": (lambda k: applying(lambda h: h * (0.5, 0.501)[k]), "was 0.5, and is now 0.501"),
    "an array": (lambda k: applying(lambda h: h * np.roll(RAMP, k)), "constant array"),
    "an op": (lambda k: applying((ops.sin, ops.cos)[k]), "inputs|count of"),
    "an axis": (lambda k: applying(lambda h: ops.cumsum(h, axis=k)), "attributes"),
    "a branch": (lambda k: branching(2.0 + k), "was 2, and is now 3"),
    "a frozen layer": (lambda k: frozen(1 + k), "inputs|count of"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fingerprint_sees_a_change_but_not_the_names_of_a_second_model(change):
    build, message = CHANGES[change]
    first = traced(build(0))
    assert program_difference(first, traced(build(0))) is None
    assert re.search(message, program_difference(first, traced(build(1))))


def test_a_constant_may_be_rounded_otherwise():
    first, second = (traced(applying(lambda h, k=k: h * (RAMP * k))) for k in (1, 1 + 3e-7))
    assert not np.array_equal(first["floats"], second["floats"])
    assert program_difference(first, second) is None


def test_other_code_is_refused_and_settings_stand_in_after_an_upgrade(tmp_path, monkeypatch):
    def fit(slope=0.1, loss=lambda y, p: ops.square(y - p), epochs=2):
        model = quick_mlp(layers.LeakyReLU(slope), loss=loss)
        options = {"verbose": 0, "strategy": "single", "checkpoint_dir": tmp_path}
        return tfdist.fit(model, X, Y, epochs=epochs, **options)

    fit(epochs=1)
    with pytest.raises(tfdist.TfdistError, match=r"slope` of LeakyReLU .* was 0.1, and is now 0.2"):
        fit(slope=0.2)

    def trace_as_a_new_keras_would(model, example):
        found = trace_program(model, example)
        return found | {"digest": "", "conditions": {"version of keras": "99"}}

    monkeypatch.setattr(
        "tfdist.training.checkpoints.identity.trace_program", trace_as_a_new_keras_would
    )
    with pytest.raises(tfdist.TfdistError, match="the code of loss 0"):
        fit(loss=lambda y, p: ops.abs(y - p))
    with pytest.warns(tfdist.TfdistWarning, match="because the version of keras has changed"):
        assert fit().epoch == [0, 1]
