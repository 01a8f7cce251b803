"""One epoch's steps: compiled runs inside, Python between them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import keras
import numpy as np

from tfdist.data.feed import Feed
from tfdist.data.source import Source
from tfdist.engines.base import Engine
from tfdist.errors import InputError, warn
from tfdist.model.calls import Mode, compile_marks, has_own_step, same_objects
from tfdist.planning.step_checks import varying_shapes
from tfdist.training.callbacks import BatchHooks
from tfdist.training.progress import Progress

# How long a compiled run should last: Ctrl-C and the progress bar wait for it to end.
_RUN_SECONDS = 0.2
_MANY_COMPILATIONS = 12

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_STEPS_ARGUMENTS = {"train": "steps_per_epoch", "test": "validation_steps (in evaluate, steps)"}


class Runner:
    """A step and the data that it runs on. Making one checks that the two go together."""

    def __init__(
        self,
        model: keras.Model,
        engine: Engine,
        mode: Mode,
        source: Source,
        steps: int | None,
        callbacks: Sequence[keras.callbacks.Callback],
        prefix: str = "",
    ) -> None:
        self._model, self._mode = model, mode
        self._hooks = BatchHooks(callbacks, mode)
        if source.endless and steps is None and not self._hooks.every_batch:
            raise InputError(
                f"The {prefix}data never ends, so this call would not. Pass "
                f"{_STEPS_ARGUMENTS.get(mode, 'steps')}, or do not repeat the data."
            )
        self._prepare = partial(engine.prepare, mode, source, prefix)
        self.step = self._prepare()
        self._compiled_with = compile_marks(model, mode)
        self.steps = steps or source.batches
        one_by_one = self._hooks.every_batch or not self.step.loops
        self.feed = Feed(
            source,
            steps,
            engine.place,
            one_by_one=one_by_one,
            may_reside=engine.can_hold(source.example),
            limits=self.step.limits,
            prefix=prefix,
        )
        self._run_length, self._compilations = 1, 0

    def results(self, epoch: int, progress: Progress | None) -> Iterator[Any]:
        """Run an epoch. Yields the logs after each run of steps, or each batch's predictions."""
        marks = compile_marks(self._model, self._mode)
        if not same_objects(marks, self._compiled_with):  # a callback has compiled the model again
            self.step, self._compiled_with = self._prepare(), marks
        done = 0
        with closing(self.feed.epoch(epoch)) as blocks, ExitStack() as at_end:
            at_end.callback(self.step.release)
            for block in blocks:
                position = block.start
                while position < block.stop:
                    self._hooks.begin(done)
                    # Keras runs one more batch when asked to stop before an epoch's first.
                    stop = min(block.stop, position + (1 if self._stopped else self._run_length))
                    began, compilations = time.monotonic(), self.step.compilations
                    reached, result = self.step.run(block, position, stop, self._hooks.halt_on_nan)
                    if block.order is not None:
                        self._pace(reached - position, time.monotonic() - began)
                    done, position = done + reached - position, reached
                    predicts = self._mode == "predict"
                    logs = {} if predicts else plain_logs(result)
                    if self._hooks.every_batch:
                        self.step.release()
                    if self.step.compilations > compilations:
                        self._count_compilation()
                    self._hooks.end(done - 1, {"outputs": result} if predicts else logs)
                    if progress:
                        progress.advance(done, logs, self.step.compilations > compilations)
                    yield result if predicts else logs
                    if self._stopped:
                        return

    def logs(self, epoch: int, progress: Progress | None) -> dict[str, Any]:
        """Run an epoch, and return its logs."""
        logs: dict[str, Any] | None = None
        for latest in self.results(epoch, progress):
            logs = latest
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
