"""In an environment that has JAX and no TensorFlow."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from tests.support import run_notebook, run_python

ROOT = Path(__file__).parents[2]


def test_there_is_no_tensorflow():
    assert importlib.util.find_spec("tensorflow") is None


def test_setup_picks_the_only_backend_and_is_safe_to_repeat():
    printed = run_python(
        """
        import tfdist
        tfdist.setup(cpu_devices=2)
        import keras
        keras.ops.ones(1)
        tfdist.setup(cpu_devices=2)
        tfdist.setup()
        for arguments in [{"cpu_devices": 3}, {"backend": "tensorflow"}]:
            try:
                tfdist.setup(**arguments)
            except tfdist.TfdistError as error:
                print(error)
        """,
        KERAS_BACKEND="",
    )
    assert "JAX has already started" in printed and 'already loaded on "jax"' in printed


def test_the_notebook_runs_on_eight_host_devices(tmp_path):
    printed = run_notebook("deephit_kaggle_t4x2.ipynb", 8, tmp_path, KERAS_BACKEND="")
    assert printed.count("tfdist: mirrored on CPU:0 to CPU:7 (jax") >= 2


def test_the_command_line_trains_deephit(tmp_path):
    config = ROOT / "configs/deephit.yaml"
    command = [sys.executable, "-m", "tfdist", "fit", "--config", config, "--out", tmp_path / "run"]
    subprocess.run(command, check=True, capture_output=True)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["c_td"][0] > 0.6
