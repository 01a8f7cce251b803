import numpy as np
import pandas as pd
import pytest

from tfdist.cli import main


@pytest.fixture(scope="session")
def patients():
    """Two causes: age drives the first and the arm drives the second. Do not change it in place."""
    rng = np.random.default_rng(0)
    rows = 2000
    age, arm = rng.normal(60, 10, rows).round(1), rng.choice(["drug", "placebo"], rows)
    log_rates = np.c_[np.zeros(rows), (age - 60) / 5, np.where(arm == "drug", -2, 1)]
    waits = rng.exponential(100 * np.exp(-log_rates))
    return pd.DataFrame(
        {
            "duration": waits.min(axis=1).round(2),
            "event": waits.argmin(axis=1),
            "age": age,
            "arm": arm,
            "marker": np.where(rng.random(rows) < 0.1, np.nan, rng.uniform(0, 3000, rows).round(2)),
            "split": np.resize(["train", "train", "train", "val", "test"], rows),
        }
    )


@pytest.fixture
def write(tmp_path):
    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def succeeds(capsys):
    def succeeds(*arguments):
        status, captured = main(list(map(str, arguments))), capsys.readouterr()
        assert status == 0, captured.err
        return captured

    return succeeds


@pytest.fixture
def fails(capsys):
    """Run a command that must fail, and return its message."""

    def fails(*arguments):
        assert main(list(map(str, arguments))) == 1
        errors = capsys.readouterr().err
        assert errors.count("error: ") == 1 and "Traceback" not in errors
        return errors

    return fails
