"""One epoch's steps: compiled runs inside, Python between them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from tfdist.cluster.team import Team
from tfdist.data.batch import Block
from tfdist.data.feed import Feed
from tfdist.engines.base import Engine, Step, Workload
from tfdist.errors import InputError, warn
from tfdist.hardware.description import Hardware
from tfdist.model.calls import compile_marks, has_own_step, same_objects
from tfdist.planning.facts import Request
from tfdist.planning.plan import Plan
from tfdist.planning.step_checks import varying_shapes
from tfdist.training.breaks import Breaks, Pause, Paused
from tfdist.training.callbacks import BatchHooks
from tfdist.training.progress import Progress
from tfdist.training.stopwatch import Stopwatch
from tfdist.training.supervisor import Supervisor

# How long a compiled run should last: Ctrl-C and the progress bar wait for it to end.
_RUN_SECONDS = 0.2
_MANY_COMPILATIONS = 12

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_STEPS_ARGUMENTS = {"train": "steps_per_epoch", "test": "validation_steps (in evaluate, steps)"}

Logs = dict[str, Any]


class Runner:
    """A step and the data that it runs on. Making one checks that the two go together."""

    def __init__(
        self,
        model: keras.Model,
        engine: Engine,
        workload: Workload,
        hardware: Hardware,
        request: Request,
        steps: int | None,
        callbacks: Sequence[keras.callbacks.Callback],
        team: Team,
        stopwatch: Stopwatch,
    ) -> None:
        mode, source, prefix = workload
        self._model, self._mode, self._team, self.source = model, mode, team, source
        self._hooks = BatchHooks(callbacks, mode, team)
        if source.endless and steps is None and not self._hooks.every_batch:
            raise InputError(
                f"The {prefix}data never ends, so this call would not. Pass "
                f"{_STEPS_ARGUMENTS.get(mode, 'steps')}, or do not repeat the data."
            )
        self._stopwatch = stopwatch
        self.supervisor = Supervisor(model, engine, workload, hardware, request, stopwatch)
        self._compiled_with = compile_marks(model, mode)
        self.steps = steps or source.batches
        one_by_one = self._hooks.every_batch or not self.step.loops
        self.feed = Feed(
            source,
            steps,
            partial(engine.place, self.plan),
            one_by_one=one_by_one,
            may_reside=engine.can_hold(source.example),
            limits=self.step.limits,
            prefix=prefix,
            team=team,
            wants=self.step.wants,
        )
        self.breaks = Breaks()
        self._run_length, self._compilations = 1, 0
        # Without those that had to be compiled first.
        self.steps_timed = 0

    @property
    def plan(self) -> Plan:
        return self.supervisor.plan

    @property
    def step(self) -> Step:
        return self.supervisor.step

    def results(self, epoch: int, progress: Progress | None, done: int = 0) -> Iterator[Any]:
        """Run an epoch, of which `done` steps have run before a checkpoint.

        Yields the logs after each run of steps, or each batch's predictions.
        """
        marks = compile_marks(self._model, self._mode)
        if not same_objects(marks, self._compiled_with):  # a callback has compiled the model again
            self.supervisor.renew()
            self._compiled_with = marks
        self.agree()
        with closing(self.feed.epoch(epoch)) as blocks, self._releasing():
            for block in self._stopwatch.waiting_for(blocks):
                position = block.start
                while position < block.stop:
                    self._hooks.begin(done)
                    compilations = self.step.compilations
                    reached, result = self._run(block, position)
                    done, position = done + reached - position, reached
                    predicts = self._mode == "predict"
                    logs = {} if predicts else plain_logs(result)
                    if self.step.compilations > compilations:
                        self._count_compilation()
                    self._hooks.end(done - 1, {"outputs": result} if predicts else logs)
                    if progress:
                        progress.advance(done, logs, self.step.compilations > compilations)
                    yield result if predicts else logs
                    pause = self.agree()
                    self.breaks.after_run(done, logs, last=self._stopped or bool(pause))
                    if self._stopped:
                        return
                    if pause:
                        raise Paused(pause)

    def close(self) -> None:
        """A tf.data iterator that outlives the call can hang the interpreter's exit."""
        self.feed.rewind()
        self.breaks = Breaks()

    def agree(self) -> Pause:
        """A stop or a pause that one rank wants holds for all, and so does the chief's pace."""
        pause = self.breaks.wants_pause()
        if self._team.size == 1:
            return pause
        own = self._stopped, int(pause), self._run_length
        with self._stopwatch.on("agreeing"):
            stopped, greatest, self._run_length = self._team.agree(
                "between two steps", own, _merged
            )
        setattr(self._model, _STOP_FLAGS[self._mode], stopped)
        return Pause(greatest)

    def logs(
        self, epoch: int, progress: Progress | None, done: int = 0, logs: Logs | None = None
    ) -> Logs:
        """Run an epoch, and return its logs. `logs` are those after the steps already `done`."""
        for latest in self.results(epoch, progress, done):
            logs = latest
        # Processors of different makes may round differently, and callbacks must decide alike.
        shared: Logs = self._team.from_chief("ending an epoch", self._final(logs))
        return shared

    def _run(self, block: Block, position: int) -> tuple[int, Any]:
        if self._hooks.every_batch and self._mode == "train":
            self._require_same_rate()
        # Keras runs one more batch when asked to stop before an epoch's first.
        steps = 1 if self._stopped else min(self._run_length, self.breaks.steps_allowed())
        stop, began = min(block.stop, position + steps), time.monotonic()
        if self.step.outdated():
            self.supervisor.renew()
        attempt = partial(self._run_timed, block, position, stop)
        reached, result = self.supervisor.run(attempt, block.rows)
        if block.order is not None:
            self._pace(reached - position, time.monotonic() - began)
        if self._hooks.every_batch:
            self.step.pause()
        return reached, result

    def _run_timed(self, block: Block, start: int, stop: int, step: Step) -> tuple[int, Any]:
        compilations, began = step.compilations, time.monotonic()
        with self._team.stepping(step.exchanges):
            reached, result = step.run(block, start, stop, self._hooks.halt_on_nan)
        compiled = step.compilations > compilations
        self._stopwatch.seconds["compile" if compiled else "steps"] += time.monotonic() - began
        self.steps_timed += 0 if compiled else reached - start
        return reached, result

    @contextmanager
    def _releasing(self) -> Iterator[None]:
        together = False  # a rank that fails alone must not wait for the others
        try:
            yield
            together = True
        except Paused:
            together = True
            raise
        finally:
            self.step.release(together)

    def _require_same_rate(self) -> None:
        if self._team.size > 1 and self._model.optimizer is not None:
            rate = {"it": f"{float(self._model.optimizer.learning_rate):.5g}"}
            fix = "Give every rank the callback that sets it."
            self._team.require_same("the learning rate", rate, fix)

    def _final(self, logs: Logs | None) -> Logs:
        if logs is not None and not (
            self._hooks.every_batch or has_own_step(self._model, self._mode)
        ):
            return logs
        # Keras's rule for a step or callback that may have logged something else.
        results = plain_logs(self._model.get_metrics_result())
        return results if logs is None or logs.keys() == results.keys() else logs

    @property
    def _stopped(self) -> bool:
        return bool(getattr(self._model, _STOP_FLAGS[self._mode]))

    def _count_compilation(self) -> None:
        self._compilations += 1
        if self._compilations == _MANY_COMPILATIONS:
            warn(varying_shapes(f"The {self._mode} batches keep coming in new shapes"))

    def _pace(self, steps: int, seconds: float) -> None:
        self._run_length = max(1, int(_RUN_SECONDS * steps / max(seconds, 1e-6)))


def _merged(by_rank: list[tuple[bool, int, int]]) -> tuple[bool, int, int]:
    stops, pauses, run_lengths = zip(*by_rank, strict=True)
    return any(stops), max(pauses), run_lengths[0]


def plain_logs(results: Mapping[str, Any] | None) -> dict[str, Any]:
    """Flat and in order of name, with Python floats for scalars, as Keras hands logs on."""
    logs: dict[str, Any] = {}
    for name, value in sorted((results or {}).items()):
        if isinstance(value, Mapping):
            logs.update(plain_logs(value))
        elif value is not None:
            array = np.asarray(value)
            logs[name] = float(array.item()) if array.size == 1 and array.dtype != object else array
    return logs
