import subprocess
import sys
from pathlib import Path

import pytest

DEEPHIT = Path(__file__).parents[2] / "configs" / "deephit.yaml"


def test_help_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "tfdist", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "absl.flags" in imported and not imported & {"keras", "tensorflow", "jax", "pandas"}
    assert done.stdout.startswith("usage: tfdist fit") and "--cpu_devices" in done.stdout


def test_no_arguments_list_the_commands(succeeds):
    overview = succeeds().out
    assert "fit " in overview and "predict " in overview


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fti"], 'Did you mean "fit"'),
        (["fit", "--confg", "x"], 'Did you mean "--config"'),
        (["fit", "--seed", "many"], "--seed"),
        (["fit", "deephit.yaml"], '"deephit.yaml" belongs to no flag'),
        (["fit", "--config", DEEPHIT], "--out is missing"),
        (["fit", "--config", "none.yaml", "--out", "run"], "no config file none.yaml"),
        (["fit", "--config", DEEPHIT, "--out", "run", "--data", "none.csv"], "none.csv"),
        (["predict", "--run", "none", "--data", "x", "--out", "y"], "the --out of tfdist fit"),
        (["predict", "--run", "r", "--data", "x", "--out", "y", "--times", "1,-2"], "--times"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    fails, arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in fails(*arguments)
    assert not list(tmp_path.iterdir())


def test_an_unusable_out_is_found_before_the_data_is_read(fails, write, tmp_path):
    fit = "fit", "--config", DEEPHIT, "--data", "none.csv", "--out"
    mine = write("mine", "config.yaml")
    assert "is not a folder" in fails(*fit, mine / "run")
    assert "not part of a tfdist run" in fails(*fit, tmp_path)
    assert mine.read_text() == "mine"


def test_a_missing_extra_is_named(fails, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lifelines.datasets", None)
    assert 'pip install ".[survival]"' in fails("fit", "--config", DEEPHIT, "--out", tmp_path)
