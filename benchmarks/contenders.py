"""Each contender trains for a few epochs and returns the time at which each one ended."""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfdist
from benchmarks.workload import BATCH_SIZE, ROWS, STEPS, make_data, make_model

Contender = Callable[[int], list[float]]


def make_contenders(folder: Path) -> dict[str, Contender]:
    x, y = make_data()
    arrays = {"x": x, "y": y, "batch_size": BATCH_SIZE}
    dataset = {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH_SIZE), "shuffle": False}
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        scoped = make_model()
    callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=1000, restore_best_weights=True),
        # A bar that no epoch clears: the callback runs, and the disk stays out of the timing.
        keras.callbacks.ModelCheckpoint(
            folder / "model.keras", "loss", save_best_only=True, initial_value_threshold=0.0
        ),
    ]

    def stock(data: dict[str, Any], **compile_arguments: Any) -> Contender:
        return partial(_fit, make_model(**compile_arguments).fit, data)

    def ours(data: dict[str, Any], strategy: str = "single", **more: Any) -> Contender:
        return partial(_fit, partial(tfdist.fit, make_model(), strategy=strategy), data | more)

    return {
        "keras": stock(arrays),
        "keras, 32 steps a call": stock(arrays, steps_per_execution=32),
        "keras, 32 steps a call, XLA": stock(arrays, steps_per_execution=32, jit_compile=True),
        "keras, mirrored": partial(_fit, scoped.fit, arrays),
        "keras, 32 steps a call, tf.data": stock(dataset, steps_per_execution=32),
        "bare XLA loop": _bare_loop(x, y),
        "tfdist": ours(arrays),
        "tfdist, callbacks and progress": ours(arrays, callbacks=callbacks, verbose=1),
        "tfdist, mirrored": ours(arrays, "mirrored"),
        "tfdist, tf.data": ours(dataset),
    }


def _fit(fit: Callable[..., Any], arguments: dict[str, Any], epochs: int) -> list[float]:
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    callbacks = [*arguments.get("callbacks", []), clock]
    with contextlib.redirect_stdout(io.StringIO()):
        fit(**{"verbose": 0, **arguments, "epochs": epochs, "callbacks": callbacks})
    return ends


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
