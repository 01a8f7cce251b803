"""Whole calls on the two-output MLP: their time against default `model.fit`, and their memory."""

from __future__ import annotations

import gc
import resource
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

import tfdist
from benchmarks.processes import apart
from benchmarks.ratios import summary

_PARTS = flags.DEFINE_list("parts", "long,short,two,again,models,rows", "Which to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each contender.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax"], "Keras's backend.")


def _workload(backend: str, devices: int | None = None) -> Any:
    tfdist.setup(devices, backend=backend)
    from benchmarks import workload

    return workload


def first_call(
    backend: str, ours: bool, rows: int, epochs: int, split: float, devices: int | None = None
) -> float:
    """Stock Keras uses one of the devices, and tfdist all of them."""
    workload = _workload(backend, devices)
    model, data = workload.make_model(), workload.make_data(rows)
    fit = partial(tfdist.fit, model) if ours else model.fit
    call = partial(fit, *data, epochs=epochs, validation_split=split, verbose=0)
    return timeit.timeit(call, "gc.enable()", number=1, globals={"gc": gc})


def calls_again(backend: str) -> None:
    workload = _workload(backend)
    model, (x, y) = workload.make_model(), workload.make_data(1000)
    for function, data in (tfdist.fit, (x, y)), (tfdist.evaluate, (x, y)), (tfdist.predict, (x,)):
        first, second = timeit.repeat(
            partial(function, model, *data, verbose=0), number=1, repeat=2
        )
        print(f"{function.__name__}: {first:.2f} s, and then {second:.3f} s")


def many_models(backend: str, ours: bool, count: int) -> float:
    """Megabytes that the process gains with each model after the first five."""
    workload, sizes = _workload(backend), []
    for _ in range(5 + count):
        model = workload.make_model()
        fit = partial(tfdist.fit, model) if ours else model.fit
        fit(*workload.make_data(8192), validation_split=0.25, epochs=4, verbose=0)
        del model, fit
        gc.collect()
        sizes.append(_resident())
    return (sizes[-1] - sizes[4]) / count / 1e6


def more_rows(backend: str) -> None:
    workload, seconds = _workload(backend), []
    model = workload.make_model()
    for rows in (400_000, 4_000_000):
        x, y = workload.make_data(rows)
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        before = _resident()
        fit = partial(tfdist.fit, model, x, y, batch_size=128, verbose=0)
        seconds.append(min(timeit.repeat(fit, number=1, repeat=3)))
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    extra = int(status["VmHWM"].split()[0]) * 1024 - before
    copies = extra / sum(array.nbytes for array in (x, *y.values()))
    print(f"Ten times the rows take {seconds[1] / seconds[0]:.1f} times as long (at most 11)")
    print(f"The process's peak grows by {copies:.2f} times the data (at most one copy)")


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main(_: list[str]) -> None:
    backend, parts = _BACKEND.value, _PARTS.value
    calls = {
        "long": ((8000, 50, 0.2), 5),
        "short": ((1000, 1, 0.0), 0.67),
        "two": ((1000, 1, 0.0, 2), 0.77),
    }
    for part, (size, target) in calls.items():
        if part in parts:
            pairs = [
                [apart(first_call, backend, ours, *size) for ours in (True, False)]
                for _ in range(_ROUNDS.value)
            ]
            ratios = summary([theirs / ours for ours, theirs in pairs], target, 2)
            print(
                f'The "{part}" call, {pairs[-1][0]:.1f} s, is as fast as default fit times {ratios}'
            )
    if "again" in parts:
        apart(calls_again, backend)
    if "models" in parts:
        ours, theirs = (
            apart(many_models, backend, True, 100),
            apart(many_models, backend, False, 15),
        )
        print(f"Each further model leaves {ours:.1f} MB behind; under model.fit, {theirs:.1f} MB")
    if "rows" in parts:
        apart(more_rows, backend)


if __name__ == "__main__":
    app.run(main)
