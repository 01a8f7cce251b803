"""Saving and restoring callbacks' changes to the step: recompiling, and changed settings.

A compiled step keeps the Python values that it was traced with, and on JAX also those of variables
that the model does not own. A resumed run must trace its steps with these, not with the latest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from tfdist.model.calls import Mode, retrace_keys, same_objects
from tfdist.model.internals import each_replaced
from tfdist.model.state import build_eagerly, describe_model
from tfdist.training.call import Call
from tfdist.training.checkpoints.callback_state import CallbackState
from tfdist.training.checkpoints.compile_arguments import CompileArguments
from tfdist.training.checkpoints.differences import fact_difference, trace_difference
from tfdist.training.checkpoints.fingerprint import StepFingerprint
from tfdist.training.checkpoints.identity import fingerprint_step, runs_eagerly
from tfdist.training.checkpoints.settings import Settings, read_settings, write_settings
from tfdist.training.runner import Runner

# A change in a larger variable is seen in the step's fingerprint, and refused.
_MOST_VALUES = 4096


class _Traces:
    """The traces of one of the model's steps, since it was last compiled."""

    def __init__(self, model: keras.Model, mode: Mode, values: Mapping[int, Any]) -> None:
        self.marks = retrace_keys(model, mode)
        # By batch size, oldest first: the result of `StepState._values` when it was traced.
        self.values = dict(values)
        # The batch sizes that have run in this process.
        self.rows: set[int] = set()
        # The training step's fingerprint. Until the step has run, it is the saved run's.
        self.program: StepFingerprint | None = None


class StepState:
    """The changes that callbacks have made to the steps. Create it after `on_train_begin`.

    Args:
        start: The model's settings before any callback ran.
        built_for: `compiled_with(model)` when the runners were made.
        refuse: Called with how a resumed step differs from the saved one.
    """

    def __init__(
        self,
        call: Call,
        runners: Mapping[Mode, Runner],
        callbacks: CallbackState,
        start: Settings,
        built_for: list[Any],
        refuse: Callable[[str], None],
    ) -> None:
        self._call, self._model, self._runners = call, call.model, runners
        self._callbacks, self._start, self._refuse = callbacks, start, refuse
        self._compile_arguments = CompileArguments(call.model, callbacks)
        self._traces = {mode: _Traces(call.model, mode, {}) for mode in runners}
        # Values of `compiled_with`: as training began, when the variables were last built, and
        # when a checkpoint was restored.
        self._first, self._built_for = compiled_with(call.model), built_for
        self._restored: list[Any] = []
        self._unmade: str | None = None
        for mode, runner in runners.items():
            for name, around in (("run", self._run), ("rebuild_if_stale", self._rebuild_if_stale)):
                replaced = each_replaced([runner.supervisor], name, partial(around, mode))
                call.at_end.enter_context(replaced)

    def read(self) -> dict[str, Any]:
        """Return the state for a checkpoint. All ranks must call it, with the state released."""
        model, is_new = self._model, not same_objects(compiled_with(self._model), self._built_for)
        if is_new:
            self._build("train")
        traces = {mode: self._current(mode) for mode in self._runners}
        if is_new and self._call.team.rank == 0:
            traces["train"].program = fingerprint_step(model, self._runners["train"])
        recompiled = not same_objects(compiled_with(model), self._first)
        settings, program = read_settings(model), traces["train"].program
        changed, latest = self._changed(settings), None
        if recompiled or changed or program:
            latest = {"model": describe_model(model, "train"), "settings": settings}
        return {
            "compiled": self._compile_arguments.read() if recompiled else None,
            "settings": changed,
            "traced": {mode: each.values for mode, each in traces.items()},
            "latest": latest and latest | {"program": program},
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        model = self._model
        write_settings(model, self._start | saved["settings"])
        if saved["compiled"] and not same_objects(compiled_with(model), self._restored):
            self._unmade = self._compile_arguments.restore(saved["compiled"])
            write_settings(model, saved["settings"])
        self._restored = compiled_with(model)
        for mode in self._runners:
            self._traces[mode] = _Traces(model, mode, saved["traced"].get(mode, {}))
            self._build(mode)
        self._traces["train"].program = saved["latest"] and saved["latest"]["program"]

    def verify(self, saved: Mapping[str, Any]) -> None:
        """Compare the restored model with the saved one. A step that had run is compared later."""
        model, latest, traces = self._model, saved["latest"], self._traces["train"]
        if latest is None or self._call.team.rank:
            return
        difference = fact_difference(latest["model"], describe_model(model, "train"))
        if self._unmade and not difference:
            difference = fact_difference(latest["settings"], read_settings(model))
        if difference:
            self._refuse_resume(difference)
        elif not traces.values:
            self._fingerprint(traces)
        if not traces.values:
            traces.program = None  # callbacks may yet change the step before it is traced

    def _run(self, mode: Mode, run: Callable[..., Any], attempt: Any, rows: int, *more: Any) -> Any:
        runner, traces = self._runners[mode], self._traces[mode]
        if rows in traces.rows or runs_eagerly(runner):
            return run(attempt, rows, *more)
        if mode == "train":
            self._built_for = compiled_with(self._model)
        if not traces.values:
            traces.program = None
        values = traces.values.setdefault(rows, self._values())
        if mode == "train" and not traces.rows and self._call.team.rank == 0:
            with self._as_when_traced(next(iter(traces.values.values()))):
                self._fingerprint(traces)
        traces.rows.add(rows)
        with self._as_when_traced(values):
            return run(attempt, rows, *more)

    def _rebuild_if_stale(self, mode: Mode, rebuild_if_stale: Callable[[], bool]) -> bool:
        traces = self._current(mode)
        first = None if traces.rows else next(iter(traces.values.values()), None)
        with self._as_when_traced(first):
            followed = rebuild_if_stale()
        traces.marks = retrace_keys(self._model, mode)  # it may have made Keras's function
        return followed

    def _current(self, mode: Mode) -> _Traces:
        if not same_objects(retrace_keys(self._model, mode), self._traces[mode].marks):
            self._traces[mode] = _Traces(self._model, mode, {})
        return self._traces[mode]

    def _build(self, mode: Mode) -> None:
        """Make the step, and the variables that the model lacks after `compile`."""
        runner, self._built_for = self._runners[mode], compiled_with(self._model)
        runner.rebuild_if_stale()
        if runs_eagerly(runner):
            build_eagerly(self._model, mode, runner.source.example)

    def _fingerprint(self, traces: _Traces) -> None:
        """Fingerprint the training step, and object if it differs from the saved one.

        Skipped if no fingerprint was saved and no user code runs, as nothing else changes the step.
        """
        if traces.program or self._callbacks.runs_users_code:
            then, traces.program = (
                traces.program,
                fingerprint_step(self._model, self._runners["train"]),
            )
            if difference := trace_difference(then, traces.program):
                self._refuse_resume(difference)

    def _refuse_resume(self, difference: str) -> None:
        if self._unmade:
            self._refuse(
                f"A callback had compiled the model with {self._unmade}, which cannot be made "
                f"again: {difference}. Create it before training, as an attribute of the callback"
            )
        else:
            self._refuse(
                f"The step is not what callbacks had made it: {difference}. Have them keep what "
                "they change in their own attributes, or in variables"
            )

    def _changed(self, settings: Settings) -> Settings:
        return {
            name: value
            for name, value in settings.items()
            if name not in self._start or repr(self._start[name]) != repr(value)
        }

    def _variables(self) -> dict[str, Any]:
        """Return the callbacks' variables that a trace would take for constants."""
        held = self._callbacks.variables if keras.backend.backend() == "jax" else {}
        return {name: each for name, each in held.items() if math.prod(each.shape) <= _MOST_VALUES}

    def _values(self) -> dict[str, Any]:
        variables = {name: variable.numpy() for name, variable in self._variables().items()}
        return {"settings": self._changed(read_settings(self._model)), "variables": variables}

    @contextmanager
    def _as_when_traced(self, then: Mapping[str, Any] | None) -> Iterator[None]:
        if then is None:
            yield
            return
        now, variables = read_settings(self._model), self._variables()
        settings = {
            name: value
            for name, value in (self._start | then["settings"]).items()
            if name in now and repr(now[name]) != repr(value)
        }
        latest = {name: variables[name].numpy() for name in then["variables"] if name in variables}
        write_settings(self._model, settings)
        for name in latest:
            variables[name].assign(then["variables"][name])
        try:
            yield
        finally:
            write_settings(self._model, {name: now[name] for name in settings})
            for name, value in latest.items():
                variables[name].assign(value)


def compiled_with(model: keras.Model) -> list[Any]:
    """Return the objects that `compile` replaces, along with their variables."""
    return retrace_keys(model, "train")[:2]
