"""With neither TensorFlow nor JAX. It runs without conftest.py, which would load one."""

import json
import subprocess
import sys

import tfdist


def doctor(*flags):
    command = [sys.executable, "-m", "tfdist", "doctor", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    return done.stdout


def test_doctor_describes_the_machine_and_says_what_to_install():
    screen = doctor("--verify")
    assert "Backend   none" in screen and "Fix: Run `pip install tensorflow`." in screen
    result = json.loads(doctor("--json", "--backend", "jax"))
    assert result["hardware"]["cpus"] >= 1 and list(result["builds"]) == ["keras"]
    assert [(f["code"], f["fix"]) for f in result["findings"]] == [
        ("no-backend", "Run `pip install jax`.")
    ]


def test_check_reports_it_too():
    assert [finding.code for finding in tfdist.check().findings] == ["no-backend"]
