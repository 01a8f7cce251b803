"""The contenders on the JAX backend."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any

import keras

from benchmarks import bare_loops
from benchmarks.timing import Comparison, Contender, bare, callbacks_and_progress, ours, stock
from benchmarks.workload import BATCH_SIZE, make_data, make_model

COMPARISONS: list[Comparison] = [
    ("tfdist", ("keras",), 4),
    ("tfdist, saved by TensorFlow", ("keras",), 4),
    ("tfdist, callbacks and progress", ("keras",), 4),
    ("tfdist", ("keras, 32 steps a call",), None),
    ("tfdist, mirrored", ("keras, DataParallel",), None),
    ("tfdist", ("bare scan",), None),
]


def make_contenders(folder: Path) -> dict[str, Contender]:
    x, y = make_data()
    arrays = {"x": x, "y": y, "batch_size": BATCH_SIZE}
    return {
        "keras": stock(make_model(), arrays),
        "keras, 32 steps a call": stock(make_model(steps_per_execution=32), arrays),
        "keras, DataParallel": _data_parallel(arrays),
        "bare scan": bare(bare_loops.on_jax(make_model(), (x, y), BATCH_SIZE, "loop")),
        "tfdist": ours(make_model(), arrays),
        "tfdist, saved by TensorFlow": ours(_saved_by_tensorflow(folder), arrays),
        "tfdist, callbacks and progress": ours(
            make_model(), arrays | callbacks_and_progress(folder)
        ),
        "tfdist, mirrored": ours(make_model(), arrays, "mirrored"),
    }


def _saved_by_tensorflow(folder: Path) -> keras.Model:
    path = folder / "saved.keras"
    save = "import sys, benchmarks.workload as w; w.make_model().save(sys.argv[1])"
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    subprocess.run([".venv/bin/python", "-c", save, path], env=environment, check=True)
    model = keras.saving.load_model(path)
    model.jit_compile = True  # which Keras leaves off on a CPU under TensorFlow
    return model


def _data_parallel(arrays: dict[str, Any]) -> Contender:
    distribution = keras.distribution.DataParallel()
    with distribution.scope():
        fit = stock(make_model(), arrays)

    def run(epochs: int) -> list[float]:
        with distribution.scope():
            return fit(epochs)

    return run
