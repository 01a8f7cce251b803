"""The contenders on the JAX backend."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from benchmarks.timing import Comparison, Contender, callbacks_and_progress, ours, stock
from benchmarks.workload import BATCH_SIZE, ROWS, STEPS, make_data, make_model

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
        "bare scan": _bare_scan(x, y),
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
    return keras.saving.load_model(path)


def _data_parallel(arrays: dict[str, Any]) -> Contender:
    distribution = keras.distribution.DataParallel()
    with distribution.scope():
        fit = stock(make_model(), arrays)

    def run(epochs: int) -> list[float]:
        with distribution.scope():
            return fit(epochs)

    return run


def _bare_scan(x: np.ndarray, y: dict[str, np.ndarray]) -> Contender:
    """The limit: an epoch as one XLA program, with no metrics and no callbacks."""
    model, random = make_model(), np.random.default_rng(0)
    model.optimizer.build(model.trainable_weights)
    table = jax.device_put([x, *y.values()])
    state = [[v.value for v in group] for group in (model.weights, model.optimizer.variables)]

    def loss(weights: Any, features: Any, time_target: Any, event_target: Any) -> Any:
        (time_output, event_output), _ = model.stateless_call(weights, [], features)
        error = keras.losses.mean_squared_error(time_target, time_output).mean()
        return error + keras.losses.binary_crossentropy(event_target, event_output).mean()

    @jax.jit
    def epoch(state: Any, table: Any, order: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            gradients = jax.grad(loss)(state[0], *(array[rows] for array in table))
            return list(model.optimizer.stateless_apply(state[1], gradients, state[0])), None

        return jax.lax.scan(step, state, order)[0]

    def run(epochs: int) -> list[float]:
        ends = []
        for _ in range(epochs):
            order = random.permutation(ROWS).reshape(STEPS, BATCH_SIZE)
            state[:] = jax.block_until_ready(epoch(state, table, order))
            ends.append(time.perf_counter())
        return ends

    return run
