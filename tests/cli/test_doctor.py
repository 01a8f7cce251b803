import json

import keras
import pytest

import tfdist
from tests import machines
from tests.support import run_python
from tfdist.cli import main
from tfdist.hardware import detect


def test_doctor_verifies_the_strategy_that_it_chose(succeeds):
    result = json.loads(succeeds("doctor", "--verify", "--json").out)
    assert (result["ok"], result["findings"]) == (True, [])
    assert result["plan"]["strategy"] == "mirrored"
    assert result["builds"]["keras"] == keras.__version__
    assert result["verify"]["steps"] == 20 and result["verify"]["distance"] <= 1e-5


def test_verify_fails_where_the_model_differs(monkeypatch, capsys):
    def with_another_batch(model, x, y, **arguments):
        return fit(model, x, y, **arguments | {"batch_size": 31})

    fit = tfdist.fit
    monkeypatch.setattr(tfdist, "fit", with_another_batch)
    assert main(["doctor", "--verify"]) == 1
    assert "error [verify-failed]" in capsys.readouterr().out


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
