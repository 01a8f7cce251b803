"""Timing this machine: a few real steps, or else a matrix product and a sum."""

from __future__ import annotations

import itertools
import time
import timeit
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
from keras import ops

from tfdist.cluster.team import Team
from tfdist.data.batch import Batch
from tfdist.hardware.catalogue import Device
from tfdist.hardware.description import is_cpu, kind_of
from tfdist.model.reading import reading_for
from tfdist.model.state import state_of
from tfdist.planning.facts import Facts
from tfdist.planning.forecast import RunSize
from tfdist.planning.plan import Plan, Range
from tfdist.training.arguments import Arguments
from tfdist.training.call import Call
from tfdist.training.planner.dummy_batches import repeated
from tfdist.training.planner.restoring import restoring
from tfdist.training.runner import Runner

# The first window warms the caches and sets the loop's pace, and does not count.
_WINDOWS, _WINDOW_SECONDS = 6, 0.3
# Slow steps get fewer windows.
_LEAST_WINDOWS, _ENOUGH_SECONDS = 3, 5.0
_TABLE_BYTES, _TABLE_STEPS = 2**26, 2000


class Timing(NamedTuple):
    # What the engine has found of the step, and what running it has shown.
    facts: Facts
    start: Range
    step: Range


def time_steps(twin: keras.Model, example: Batch, plan: Plan, run: RunSize) -> Timing:
    """Time steps as `fit` runs them, on rows like the example's, and then restore all state."""
    row_bytes = sum(array[:1].nbytes for array in example.arrays())
    steps = min(_TABLE_STEPS, max(2, _TABLE_BYTES // (row_bytes * run.batch_size)))
    # With the run's own last batch, which may have to be compiled apart.
    table = repeated(example, min(run.rows, steps * run.batch_size + run.rows % run.batch_size))
    given = Arguments(model=twin, verbose=0, micro_batch_size=plan.micro_batch_size or "auto")
    with ExitStack() as at_end:
        at_end.enter_context(restoring(state_of(twin, "train").values()))
        clock = _Clock()
        call = Call("fit", given, Team(), at_end)
        call.topology = plan.topology
        reading = reading_for(twin, "train", None, run.batch_size, shuffle=True)
        whole = run.epochs == 1 and table.rows == run.rows
        runner = call.runner("train", call.open(table, reading), reading, one_epoch=whole)
        at_end.enter_context(restoring(runner.step.extra_variables.values()))
        vars(twin)["stop_training"] = False
        _run(runner, clock)
    windows = sorted(clock.windows[1:])
    trim = len(windows) // 4  # one interruption should not widen the range
    step = Range(windows[trim], windows[-1 - trim])
    start = max(0.0, clock.compiling - clock.compiling_steps * step.low)
    return Timing(runner.supervisor.facts, Range(start, start), step)


def probe_device(name: str, dtype: str) -> Device:
    """Benchmark the default device, and return a `Device` with measured, not peak, figures."""
    side = 1024 if is_cpu(name) else 4096
    matrix, vector = ops.ones((side, side), dtype), ops.ones((2**24,), "float32")

    def best(work: Any) -> float:
        return min(timeit.repeat(lambda: float(ops.sum(work())), number=1, repeat=4))

    return Device(
        kind=kind_of(name),
        memory=0,
        tflops_float32=2 * side**3 / best(lambda: ops.matmul(matrix, matrix)) / 1e12,
        memory_gb_per_s=4 * vector.shape[0] / best(lambda: vector) / 1e9,
    )


@dataclass
class _Clock:
    """A step timer that stands in for `Progress`, and so is told of each run of steps."""

    # Seconds per step, in each window.
    windows: list[float] = field(default_factory=list)
    # The seconds and steps up to the end of the last run that compiled.
    compiling: float = 0
    compiling_steps: int = 0
    in_epoch: int = 0
    _began: float = field(default_factory=time.perf_counter)
    _steps: int = 0
    _timed: float = 0

    def advance(self, done: int, logs: Any, compiled: bool) -> None:
        now = time.perf_counter()
        self._steps, self.in_epoch = self._steps + done - self.in_epoch, done
        if compiled or not self.compiling_steps:
            self.compiling += now - self._began
            self.compiling_steps += self._steps
        elif now - self._began >= _WINDOW_SECONDS:
            self.windows.append((now - self._began) / self._steps)
            self._timed += now - self._began
        else:
            return
        self._began, self._steps = now, 0

    @property
    def has_enough(self) -> bool:
        return len(self.windows) >= (_LEAST_WINDOWS if self._timed > _ENOUGH_SECONDS else _WINDOWS)


def _run(runner: Runner, clock: Any) -> None:
    for epoch in itertools.count():
        runner.step.reset_metrics()
        clock.in_epoch = 0
        results: Any = runner.results(epoch, clock)
        with closing(results):
            if any(clock.has_enough for _ in results):
                return
