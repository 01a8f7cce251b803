"""Running an epoch as compiled chunks of several steps, with Python between the chunks."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from tfdist.cluster.team import Team
from tfdist.data.arrays import dense_bytes
from tfdist.data.batch import Block
from tfdist.data.feed import Feed, FeedSpec
from tfdist.data.prefetch import Stalled
from tfdist.engines.base import Engine, Step, Workload
from tfdist.engines.workers import current_worker
from tfdist.errors import InputError, warn
from tfdist.hardware.description import Hardware
from tfdist.model.calls import has_own_step
from tfdist.planning.facts import Request
from tfdist.planning.layouts import tiled_bytes
from tfdist.planning.plan import Plan
from tfdist.planning.step_checks import varying_shapes
from tfdist.training.callbacks import BatchHooks
from tfdist.training.loop_hooks import LoopHooks, Pause, Paused
from tfdist.training.progress import Progress
from tfdist.training.stopwatch import Stopwatch
from tfdist.training.supervisor import Supervisor

# How long a compiled chunk should last: Ctrl-C and the progress bar wait for it to end.
_CHUNK_SECONDS = 0.2
_MANY_COMPILATIONS = 12

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_STEPS_ARGUMENTS = {"train": "steps_per_epoch", "test": "validation_steps (in evaluate, steps)"}

Logs = dict[str, Any]


class Runner:
    """A step and the data that it runs on. The constructor checks that the two are compatible."""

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
        self._engine, self._execution = engine, model.steps_per_execution if model.compiled else 1
        self.steps = steps or source.batches
        self.loop_hooks = LoopHooks()
        self.feed = Feed(
            source,
            steps,
            self._consumer(),
            steps_per_execution=self._execution,
            changes=self._hooks.changes,
            prefix=prefix,
            team=team,
            gives_up=lambda: bool(self.loop_hooks.wants_pause()),
        )
        self._chunk_steps, self._compilations = 1, 0
        # Excludes the steps of chunks that compiled.
        self.steps_timed = 0

    @property
    def plan(self) -> Plan:
        return self.supervisor.plan

    @property
    def step(self) -> Step:
        return self.supervisor.step

    def begin(self) -> None:
        """Ready the step and the data. Call it before the callbacks' `on_*_begin` of the call."""
        self.rebuild_if_stale()
        self.feed.begin()

    def rebuild_if_stale(self) -> None:
        """Rebuild the step if a callback has made a change that would make Keras retrace it."""
        if self.supervisor.rebuild_if_stale():
            self.feed.set_consumer(self._consumer())

    def reset_metrics(self) -> None:
        # A step that is about to be made again knows only the metrics of the old `compile`.
        (self._model if self.supervisor.recompiled() else self.step).reset_metrics()

    def results(
        self, epoch: int, progress: Progress | None, done: int = 0, logs: Logs | None = None
    ) -> Iterator[Any]:
        """Run an epoch, yielding the logs after each chunk of steps, or each batch's predictions.

        When resuming from a checkpoint, `done` steps have already run, and gave `logs`.
        """
        self.rebuild_if_stale()
        self.agree()
        with closing(self.feed.epoch(epoch)) as blocks, self._releasing():
            try:
                waited_for = self._stopwatch.waiting_for(blocks)
                yield from self._executions(waited_for, progress, done, logs or {})
            except Stalled:
                raise Paused(self.agree()) from None

    def _executions(
        self, blocks: Iterator[Block], progress: Progress | None, done: int, logs: Logs
    ) -> Iterator[Any]:
        """Run the blocks in executions: the steps between a batch's begin and end hooks."""
        # Keras runs one more execution when it is asked to stop before an epoch's first.
        exact = self._hooks.every_batch or self._stopped
        size, predicts = self._execution if exact else 1, self._mode == "predict"
        block, position = None, 0
        outputs: list[Any] = []
        under_way = done % size > 0 and self.feed.expects(done)
        while True:
            if not under_way and self.feed.expects(done):
                under_way = self._begin_execution(done)
            if block is None or position == block.stop:
                if (block := next(blocks, None)) is None:
                    break
                position = block.start
            under_way = under_way or self._begin_execution(done)  # data longer than it says
            compilations = self.step.compilations
            reached, result = self._run(block, position, size - done % size if exact else None)
            done, position = done + reached - position, reached
            if compiled := self.step.compilations > compilations:
                self._count_compilation()
            logs, outputs = ({}, [*outputs, result]) if predicts else (plain_logs(result), [])
            if done % size == 0 or not self.feed.expects(done):
                self._end_execution(done + -done % size, logs, outputs)
                under_way, outputs = False, []
            if progress:
                progress.advance(done, logs, compiled)
            yield result if predicts else logs
            pause = self.agree()
            stops = self._stopped and not under_way
            self.loop_hooks.after_chunk(done, logs, last=stops or bool(pause))
            if stops:
                return
            if pause:
                raise Paused(pause)
        if under_way and done % size:
            self._end_execution(done + -done % size, logs, outputs)

    def _begin_execution(self, done: int) -> bool:
        self._hooks.begin(done)
        if self._hooks.changes.between_executions and self.supervisor.may_be_outdated():
            self.rebuild_if_stale()
        return True

    def _end_execution(self, stop: int, logs: Logs, outputs: list[Any]) -> None:
        """Call the batch-end hooks. As in Keras, a short execution is numbered as if full."""
        if self._hooks.every_batch:
            self.step.sync_for_reading()
        if outputs:
            joined = outputs[0] if len(outputs) == 1 else join_outputs(self._engine, outputs)
            logs = {"outputs": joined}
        self._hooks.end(stop - 1, logs)

    def _consumer(self) -> FeedSpec:
        step, most = self.step, self._execution if self._hooks.every_batch else sys.maxsize
        place, worker = partial(self._engine.place, self.plan), current_worker()
        return FeedSpec(
            place,
            place_table=partial(worker.tables.place, self.plan.devices, place) if worker else None,
            # Ranks must run the same program, whatever else each has trained before.
            pads_table=self.plan.ranks == 1,
            # A loader's thread would run Python out of turn.
            reads_ahead=worker is None,
            most=most if step.loops else 1,
            may_reside=self._engine.can_hold(self.source.example),
            array_bytes=tiled_bytes if self.plan.devices[0].startswith("TPU") else dense_bytes,
            limits=step.limits,
            wants=step.wants,
        )

    def close(self) -> None:
        """Drop the data iterator: a tf.data one that outlives the call can hang Python's exit."""
        self.feed.rewind()
        self.loop_hooks = LoopHooks()

    def agree(self) -> Pause:
        """Return the pause that any rank wants. Also share any stop flag and the chief's pace."""
        pause = self.loop_hooks.wants_pause()
        if self._team.size == 1:
            return pause
        own = self._stopped, int(pause), self._chunk_steps
        with self._stopwatch.on("agreeing"):
            stopped, greatest, self._chunk_steps = self._team.agree(
                "between two steps", own, _merged
            )
        setattr(self._model, _STOP_FLAGS[self._mode], stopped)
        return Pause(greatest)

    def logs(
        self, epoch: int, progress: Progress | None, done: int = 0, logs: Logs | None = None
    ) -> Logs:
        """Run an epoch, and return its logs. `logs` are those after the steps already `done`."""
        for latest in self.results(epoch, progress, done, logs):
            logs = latest
        # Processors of different makes may round differently, and callbacks must decide alike.
        shared: Logs = self._team.from_chief("ending an epoch", self._final(logs))
        return shared

    def _run(self, block: Block, position: int, most: int | None) -> tuple[int, Any]:
        if (worker := current_worker()) and worker.interrupted:
            raise KeyboardInterrupt
        if self._hooks.every_batch and self._mode == "train":
            self._require_same_rate()
        steps = min(most or sys.maxsize, self._chunk_steps, self.loop_hooks.steps_allowed())
        stop, began = min(block.stop, position + steps), time.monotonic()
        if self.step.outdated():
            self.supervisor.rebuild()
        if self._hooks.changes.before_first_batch:
            self.supervisor.retrace_on_first_step()
        attempt = partial(self._run_timed, block, position, stop)
        reached, result = self.supervisor.run(attempt, block.rows)
        if block.order is not None:
            self._pace(reached - position, time.monotonic() - began)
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
        self._chunk_steps = max(1, int(_CHUNK_SECONDS * steps / max(seconds, 1e-6)))


def _merged(by_rank: list[tuple[bool, int, int]]) -> tuple[bool, int, int]:
    stops, pauses, chunk_steps = zip(*by_rank, strict=True)
    return any(stops), max(pauses), chunk_steps[0]


def join_outputs(engine: Engine, batches: Sequence[Any]) -> Any:
    """Join the predictions of several batches, output by output."""
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else engine.concatenate(parts), *batches
    )


def plain_logs(results: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return flat logs sorted by name, with Python floats for scalars, as Keras passes them on."""
    logs: dict[str, Any] = {}
    for name, value in sorted((results or {}).items()):
        if isinstance(value, Mapping):
            logs.update(plain_logs(value))
        elif value is not None:
            array = np.asarray(value)
            is_number = array.ndim == 0 and array.dtype.kind not in "OSU"
            logs[name] = float(array) if is_number else array
    return logs
