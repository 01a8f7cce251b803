import json

import keras
import pytest

import tfdist
from tests import machines
from tests.support import ON_TENSORFLOW, run_python
from tfdist.cli import _verify, main
from tfdist.hardware import detect
from tfdist.hardware.description import Hardware


@pytest.mark.beyond_core
def test_doctor_verifies_every_model_beside_keras(succeeds):
    result = json.loads(succeeds("doctor", "--verify", "--strategies", "mirrored", "--json").out)
    assert (result["ok"], result["findings"]) == (True, [])
    assert result["plan"]["strategy"] == "mirrored"
    assert result["builds"]["keras"] == keras.__version__
    runs = result["verify"]["runs"]
    models = [run["model"] for run in runs]
    assert models == ["BatchNormalization", "attention", "LSTM", "own train_step"]
    assert all(run["distance"] <= 1e-5 and run["rows_per_second"] > 0 for run in runs)


def test_verify_goes_on_past_a_model_that_differs_or_fails(monkeypatch, capsys):
    def faulty(model, x, y, strategy, **arguments):
        if strategy == "single":
            raise RuntimeError("the driver has gone")
        return model.fit(x, y, **arguments | {"batch_size": 31})

    monkeypatch.setattr(tfdist, "fit", faulty)
    monkeypatch.setattr(_verify, "MODELS", dict(list(_verify.MODELS.items())[:1]))
    assert main(["doctor", "--verify", "--strategies", "single,mirrored"]) == 1
    screen = capsys.readouterr().out
    rows = [line.replace("|", " ").split() for line in screen.splitlines() if line[:2] == "| "]
    assert [(row[0], row[-1]) for row in rows[1:]] == [
        ("single", "failed"),
        ("mirrored", "differs"),
    ]
    assert screen.count("error [verify-failed]") == 2 and "the driver has gone" in screen


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (
            Hardware("tensorflow", ("GPU:0", "GPU:1")),
            ["single", "mirrored", "mesh", "sharded", "pipeline"],
        ),
        (Hardware("tensorflow", mesh_obstacle="no JAX"), ["single"]),
        (
            Hardware("tensorflow", launcher="MPICH", processes=2, joined=("multi_worker", "mesh")),
            ["multi_worker", "mesh", "sharded"],
        ),
    ],
)
def test_verify_tries_each_strategy_that_the_machine_runs(hardware, expected):
    assert _verify.runnable_strategies(hardware) == expected


def test_verify_refuses_a_strategy_that_cannot_run(capsys):
    assert main(["doctor", "--verify", "--strategies", "horovod"]) == 1
    assert "those that run here: single, mirrored" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "status", "expected"),
    [
        ("kaggle-t4x2", 0, "2 x Tesla T4, 15 GiB, compute capability 7.5, PCIe"),
        ("kaggle-tpu-v3-8", 1, "v3, 4 chips"),
    ],
)
def test_doctor_shows_a_machine_on_one_screen(
    monkeypatch, tmp_path, capsys, name, status, expected
):
    machines.become(monkeypatch, tmp_path, **machines.MACHINES[name])
    monkeypatch.setattr(
        detect.devices_module(keras.backend.backend()), "probe", lambda found: found
    )
    assert main(["doctor"]) == status
    screen = capsys.readouterr().out
    assert expected in screen and "Notebook  Kaggle" in screen and "-unreachable]" in screen
    assert len(screen.splitlines()) <= 24


@pytest.mark.skipif(not ON_TENSORFLOW, reason="only TensorFlow has a bridge")
def test_doctor_tries_the_bridge_to_jax(monkeypatch, capsys):
    monkeypatch.setattr("tfdist.engines.tf.bridge.trial._failure", lambda: "AttributeError")
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.count("[bridge-broken]") == 1


def test_doctor_reports_a_backend_that_does_not_load():
    printed = run_python(
        """
        import sys
        sys.modules["jax"] = type(sys)("jax")  # there, but with nothing in it
        from tfdist.cli import main
        assert main(["doctor", "--backend", "jax"]) == 1
        """
    )
    assert "[backend-broken]" in printed and "pip install --force-reinstall jax" in printed
