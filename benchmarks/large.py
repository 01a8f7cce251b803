"""Measure what splitting a model saves in memory, and what a pipeline's overlap gains in speed."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from absl import app, flags

import tfdist
from benchmarks.processes import apart

_PARTS = flags.DEFINE_list("parts", "memory,speed", "Which of the two to run; JAX has the first.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed runs of each contender.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax"], "Keras's backend.")

_DEVICES = 4
_MODELS = {
    "MLP": {"depth": 16, "width": 1024},
    "transformer": {"blocks": 8, "width": 384, "heads": 6, "length": 32, "words": 2000},
}


def measure_memory(backend: str, name: str, strategy: str) -> tuple[float, float, int]:
    """The fullest device's state, and its peak in a step, as shares of the state; and the state."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    tfdist.setup(_DEVICES, backend)
    from benchmarks import planned_models
    from benchmarks.buffers import fullest_share, state_by_device

    with tfdist.lazy():
        model = (_mlp if name == "MLP" else planned_models.transformer)(**_MODELS[name])
    data = planned_models.data_for(model, 16)
    fit = partial(tfdist.fit, model, *data, verbose=0, strategy=strategy)
    on_mesh = backend == "jax" or strategy == "sharded"
    peak = (_peak_on_mesh if on_mesh else _peak_on_tensorflow)(fit, model)
    share = fullest_share(model)
    state = max(state_by_device(model).values()) / share
    return share, peak / state, round(state)


def _peak_on_mesh(fit: Callable[[], Any], model: Any) -> int:
    """The compiler's figure for one device."""
    from unittest import mock

    from tfdist.engines.mesh import steps

    with mock.patch.object(steps, "peak_bytes", wraps=steps.peak_bytes) as asked:
        fit()
    return max(steps.peak_bytes(call.args[0]) for call in asked.call_args_list)


def _peak_on_tensorflow(fit: Callable[[], Any], model: Any) -> int:
    from benchmarks.buffers import state_by_device
    from benchmarks.step_peak import devices_of_ops, peak_by_device

    model.supports_jit = False  # so that one device, too, allocates op by op
    beyond_state = peak_by_device(fit, devices_of_ops(fit))
    return max((beyond_state + state_by_device(model)).values())


def measure_speed(rounds: int) -> dict[str, list[float]]:
    """Seconds an epoch, round by round. XLA keeps each stage to one thread."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "true"  # or both devices share that one thread
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tfdist.setup(2, "tensorflow")
    from benchmarks.planned_models import data_for

    def contender(**arguments: Any) -> Callable[[], Any]:
        model = _mlp(depth=8, width=512)
        model.jit_compile = True
        return partial(tfdist.fit, model, *data_for(model, 8192), 2048, verbose=0, **arguments)

    contenders = {
        "pipeline": contender(strategy="pipeline"),
        "the same stages, one batch": contender(strategy="pipeline", micro_batch_size=2048),
        "one device": contender(strategy="single"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):  # the first compiles
        for name, fit in contenders.items():
            began = time.perf_counter()
            fit()
            seconds[name].append(time.perf_counter() - began)
    return {name: times[1:] for name, times in seconds.items()}


def _mlp(depth: int, width: int) -> Any:
    import keras

    stack = [keras.layers.Dense(width, "relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *stack, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def main(_: list[str]) -> None:
    backend = _BACKEND.value
    if "memory" in _PARTS.value:
        print(f"\nThe fullest of {_DEVICES} devices, in quarters of the weights and Adam's state")
        print(f"{'':<26}{'state MB':>9}{'held':>7}{'peak':>7}")
        for name in _MODELS:
            for strategy in ["single", "sharded"] + ["pipeline"] * (backend == "tensorflow"):
                held, peak, state = apart(measure_memory, backend, name, strategy)
                label = f"{name}, {strategy}"
                print(f"{label:<26}{state / 1e6:9.0f}{held * 4:7.2f}{peak * 4:7.2f}", flush=True)
    if "speed" in _PARTS.value and backend == "tensorflow":
        seconds = apart(measure_speed, _ROUNDS.value)
        ours = seconds.pop("pipeline")
        print(f"\nA pipeline of two one-thread devices ({statistics.median(ours):.2f} s an epoch)")
        for name, times in seconds.items():
            low, middle, high = np.percentile(np.divide(times, ours), [0, 50, 100])
            print(f"{middle:.2f} times as fast as {name} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    app.run(main)
