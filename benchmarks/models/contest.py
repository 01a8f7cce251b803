"""For each model and kind of data: find the best peer and limit, and take turns with them."""

from __future__ import annotations

import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import tfdist
from benchmarks.ratios import summary

# Runs an epoch, and returns its seconds.
Turn = Callable[[], float]
# Only a setting that comes this near to the best goes on to the rounds.
_NEAR = 1.25
_TRIAL_STEPS = 4


def measure(backend: str, name: str, rounds: int) -> None:
    tfdist.setup(backend=backend)
    import tensorflow as tf

    from benchmarks.models.workloads import WORKLOADS

    load = WORKLOADS[name]
    x, y = load.data()
    few = tf.nest.map_structure(lambda array: array[: _TRIAL_STEPS * load.batch_size], (x, y))
    settings = [
        {"jit_compile": jit, "steps_per_execution": steps}
        for jit, steps in itertools.product((True, False), (1, 32))
    ]
    # The first fit of a process pays for imports, so it is nobody's.
    first = _fit(load.model().fit, x=few[0], y=few[1], batch_size=load.batch_size)
    first()
    if backend == "jax":  # where an epoch with no compiler can take minutes
        eager = _fit(
            load.model(jit_compile=False).fit, x=few[0], y=few[1], batch_size=load.batch_size
        )
        eager()
        settings = settings[:2] if eager() > 2 * first() else settings

    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(load.batch_size)
    dataset, cached = batches.prefetch(2), batches.cache().prefetch(2)
    kinds = [
        ("arrays", (x, y), {"x": x, "y": y, "batch_size": load.batch_size}),
        ("tf.data", dataset, {"x": dataset, "shuffle": False}),
    ]
    if name == "small-mlp":  # whose step is quicker than the slicing of its batch
        kinds.append(("cached tf.data", cached, {"x": cached, "shuffle": False}))
    for kind, data, arguments in kinds:
        groups = {
            "tfdist": {"": _fit(partial(tfdist.fit, load.model()), **arguments)},
            "peer": {_label(each): _fit(load.model(**each).fit, **arguments) for each in settings},
            "limit": _limits(backend, load, data),
        }
        _compare(f"{name}, {kind}", groups, load.steps, rounds)


def _compare(title: str, groups: dict[str, dict[str, Turn]], steps: int, rounds: int) -> None:
    whole, finalists = {}, {}
    for group, turns in groups.items():
        whole[group] = min(timeit.timeit(turn, number=1) for turn in turns.values())
        warm = {label: turn() for label, turn in turns.items()}
        near = _NEAR * min(warm.values())
        finalists |= {(group, label): turns[label] for label in turns if warm[label] <= near}
    times: dict[tuple[str, str], list[float]] = {key: [] for key in finalists}
    for _, (key, turn) in itertools.product(range(rounds), finalists.items()):
        times[key].append(turn())
    ours = times["tfdist", ""]
    print(f"\n{title}: {1e3 * statistics.median(ours) / steps:.3f} ms a step")
    for group, target in (("peer", 1.0), ("limit", 0.8)):
        best = min(
            (key for key in times if key[0] == group), key=lambda k: statistics.median(times[k])
        )
        ratios = [theirs / mine for theirs, mine in zip(times[best], ours, strict=True)]
        print(f"  times as fast as the {group:<6}{summary(ratios, target, 2)}  [{best[1]}]")
    print(
        f"  first call: {whole['tfdist']:.1f} s; the quickest peer's {whole['peer']:.1f} s",
        flush=True,
    )


def _fit(fit: Callable[..., Any], **arguments: Any) -> Turn:
    import keras

    marks: list[float] = []

    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    def turn() -> float:
        clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        fit(**arguments, verbose=0, callbacks=[clock])
        return marks[-1] - marks[-2]

    return turn


def _limits(backend: str, load: Any, data: Any) -> dict[str, Turn]:
    from benchmarks import bare_loops

    # No XLA loop can read tf.data, and in one a CPU's convolutions are twenty times slower.
    kinds = ["loop"] * (isinstance(data, tuple) and not load.convolutions) + ["step"]
    make = getattr(bare_loops, f"on_{backend}")
    return {
        f"XLA {xla}": partial(
            timeit.timeit, make(load.model(), data, load.batch_size, xla), number=1
        )
        for xla in kinds + [None] * (backend == "tensorflow")
    }


def _label(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
