"""`tfdist.check` reports what `fit` would raise or warn of, and `fit` acts on the same findings."""

import random

import keras
import numpy as np
import pytest

import tfdist
from tests import machines
from tests.parity.oracle import Batches
from tests.support import quick_mlp, regression
from tfdist.hardware import detect

X, Y = regression(40)


def codes(report):
    return [(finding.severity, finding.code) for finding in report.findings]


def test_a_sound_call_has_no_findings_and_changes_nothing():
    model = quick_mlp()
    before, seed = model.get_weights(), random.getstate()
    report = tfdist.check(model, X, Y, batch_size=8, validation_split=0.2)
    assert report.ok and str(report) == "No problems found."
    np.testing.assert_equal(model.get_weights(), before)
    assert random.getstate() == seed
    assert tfdist.check() == tfdist.check(model) == report


def test_bad_input_is_a_finding_with_its_cause_and_its_fix():
    report = tfdist.check(quick_mlp(), np.where(X > 2, np.nan, X), Y[:5])
    assert not report.ok
    assert codes(report) == [("error", "bad-input"), ("warning", "caution")]
    assert report.findings[0].message == "y has 5 rows, but x has 40."
    assert "\n  Fix: Pass the same rows" in str(report)


def test_a_generator_is_left_unread():
    batches = iter([(X, Y)])
    assert codes(tfdist.check(quick_mlp(), batches)) == [("info", "not-checked")]
    assert len(list(batches)) == 1
    assert tfdist.check(quick_mlp(), Batches([(X[:, :2], Y)])).findings[0].code == "bad-input"


def test_an_argument_that_fit_lacks_is_refused():
    with pytest.raises(TypeError, match="batchsize"):
        tfdist.check(quick_mlp(), X, Y, batchsize=8)


@pytest.fixture
def idle(monkeypatch, tmp_path):
    """Puts this process, whose backend reaches only the CPU, on a machine with more."""

    def idle(name):
        machines.become(monkeypatch, tmp_path, **machines.MACHINES[name])
        devices = detect.devices_module(keras.backend.backend())
        monkeypatch.setattr(devices, "probe", lambda machine: machine)

    return idle


def test_a_tpu_that_the_backend_cannot_reach_stops_fit_unless_the_cpu_is_asked_for(idle):
    idle("kaggle-tpu-v3-8")
    model = quick_mlp()
    assert codes(tfdist.check(model, X, Y)) == [("error", "tpu-unreachable")]
    with pytest.raises(tfdist.TfdistError, match=r"has a TPU v3, but Keras's.*jax\[tpu\]"):
        tfdist.fit(model, X, Y, verbose=0)
    assert model.optimizer.iterations.numpy() == 0
    with pytest.warns(tfdist.TfdistWarning, match="cannot reach it"):
        assert tfdist.fit(model, X, Y, verbose=0, strategy="single").plan.devices == ("CPU:0",)


def test_training_on_the_cpu_beside_a_gpu_is_never_silent(idle):
    idle("kaggle-p100")
    with pytest.warns(tfdist.TfdistWarning, match="Tesla P100.*runs on the CPU"):
        plan = tfdist.fit(quick_mlp(), X, Y, verbose=0).plan
    assert "found a GPU, but cannot use it" in plan.reason
