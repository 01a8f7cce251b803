"""The contenders on the TensorFlow backend."""

from __future__ import annotations

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.timing import Comparison, Contender, callbacks_and_progress, ours, stock
from benchmarks.workload import BATCH_SIZE, ROWS, STEPS, make_data, make_model

_TUNED = ("keras, 32 steps a call", "keras, 32 steps a call, XLA")
COMPARISONS: list[Comparison] = [
    ("tfdist", ("keras",), 10),
    ("tfdist", _TUNED, 3),
    ("tfdist, callbacks and progress", ("keras",), 10),
    ("tfdist, callbacks and progress", _TUNED, 3),
    ("tfdist, mirrored", ("keras, mirrored",), 10),
    ("tfdist, tf.data", ("keras, 32 steps a call, tf.data",), None),
    ("tfdist", ("bare XLA loop",), None),
]


def make_contenders(folder: Path) -> dict[str, Contender]:
    x, y = make_data()
    arrays = {"x": x, "y": y, "batch_size": BATCH_SIZE}
    dataset = {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH_SIZE), "shuffle": False}
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        scoped = make_model()
    return {
        "keras": stock(make_model(), arrays),
        "keras, 32 steps a call": stock(make_model(steps_per_execution=32), arrays),
        "keras, 32 steps a call, XLA": stock(
            make_model(steps_per_execution=32, jit_compile=True), arrays
        ),
        "keras, mirrored": stock(scoped, arrays),
        "keras, 32 steps a call, tf.data": stock(make_model(steps_per_execution=32), dataset),
        "bare XLA loop": _bare_loop(x, y),
        "tfdist": ours(make_model(), arrays),
        "tfdist, callbacks and progress": ours(
            make_model(), arrays | callbacks_and_progress(folder)
        ),
        "tfdist, mirrored": ours(make_model(), arrays, "mirrored"),
        "tfdist, tf.data": ours(make_model(), dataset),
    }


def _bare_loop(x: np.ndarray, y: dict[str, np.ndarray]) -> Contender:
    """The limit: an epoch as one XLA program, with no metrics and no callbacks."""
    model, random = make_model(), np.random.default_rng(0)
    model.optimizer.build(model.trainable_weights)
    table = [tf.constant(array) for array in (x, *y.values())]

    @tf.function(jit_compile=True)
    def epoch(table: list[tf.Tensor], order: tf.Tensor) -> None:
        for step in tf.range(STEPS):
            features, time_target, event_target = [tf.gather(t, order[step]) for t in table]
            with tf.GradientTape() as tape:
                time_output, event_output = model(features, training=True)
                loss = tf.reduce_mean(keras.losses.mean_squared_error(time_target, time_output))
                loss += tf.reduce_mean(keras.losses.binary_crossentropy(event_target, event_output))
            model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

    def run(epochs: int) -> list[float]:
        ends = []
        for _ in range(epochs):
            epoch(table, tf.constant(random.permutation(ROWS).reshape(STEPS, BATCH_SIZE)))
            model.optimizer.iterations.numpy()  # waits for the device
            ends.append(time.perf_counter())
        return ends

    return run
