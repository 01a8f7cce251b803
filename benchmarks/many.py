"""Five folds of the two-output MLP: `fit_many` against loops of `model.fit` and `tfdist.fit`."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from absl import app, flags

from benchmarks.ratios import summary

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each contender.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax"], "Keras's backend.")
_CONTENDER = flags.DEFINE_string("contender", None, "Time this one, in this process.")
_ROWS, _FOLDS, _EPOCHS = 8000, 5, 50


def _seconds(contender: str) -> float:
    """Time a first call, with the building of its models, its tracing and its compiling."""
    import tfdist

    tfdist.setup(2 if "device" in contender else None, _BACKEND.value)
    import numpy as np

    from benchmarks import workload

    x, y = workload.make_data(_ROWS)
    folds = [np.arange(_ROWS) % _FOLDS != fold for fold in range(_FOLDS)]
    began = time.perf_counter()
    if contender == "cross_validate":
        tfdist.cross_validate(workload.make_model, x, y, epochs=_EPOCHS, verbose=0)
        return time.perf_counter() - began
    runs = [
        {"model": workload.make_model(), "x": x[rows], "y": {n: v[rows] for n, v in y.items()}}
        for rows in folds
    ]
    if contender == "fit_many":
        tfdist.fit_many(runs, epochs=_EPOCHS, verbose=0)
    elif "device" in contender:  # four long runs, which two devices can share evenly
        at_once = 1 if contender == "one device" else 2
        tfdist.fit_many(runs[:4], epochs=4 * _EPOCHS, verbose=0, max_parallel=at_once)
    else:
        for run in runs:
            fit = type(run["model"]).fit if contender == "stock" else tfdist.fit
            fit(run.pop("model"), **run, epochs=_EPOCHS, verbose=0)
    return time.perf_counter() - began


def _apart(contender: str) -> float:
    command = [sys.executable, "-m", "benchmarks.many", *sys.argv[1:], "--contender", contender]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1]).split()[-1])


def main(_: list[str]) -> None:
    if _CONTENDER.value:
        print(_seconds(_CONTENDER.value))
        return
    pairs: list[tuple[str, str, float | None]] = [
        ("fit_many", "stock", 12),
        ("cross_validate", "stock", None),
        ("fit_many", "tfdist.fit", None),
        ("two devices", "one device", 1.8),
    ]
    names = dict.fromkeys(name for pair in pairs for name in pair[:2])
    rounds = [{name: _apart(name) for name in names} for _ in range(_ROUNDS.value)]
    for ours, theirs, target in pairs:
        ratios = summary([each[theirs] / each[ours] for each in rounds], target, 2)
        print(f"{ours}, {rounds[-1][ours]:.1f} s, is as fast as {theirs} times {ratios}")


if __name__ == "__main__":
    app.run(main)
