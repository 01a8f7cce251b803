"""Turning a model into a runnable step: inspect, decide, build, and replan after a failure."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import keras

from tfdist.engines import reuse
from tfdist.engines.base import Engine, Step, Workload
from tfdist.engines.workers import current_worker
from tfdist.errors import Finding, OutOfMemory, XlaRefused, warn
from tfdist.hardware.catalogue import load_catalogue
from tfdist.hardware.description import Hardware
from tfdist.model.calls import retrace_keys, same_objects
from tfdist.model.rebuilding import UnbuiltOptimizers
from tfdist.planning.decide import decide
from tfdist.planning.facts import Facts, Request
from tfdist.planning.plan import Plan
from tfdist.planning.plan_checks import (
    plan_warnings,
    refusal_for_size,
    require_stages,
    retry_obstacle,
)
from tfdist.training.inspection import complete_facts, inspect_model, with_profile
from tfdist.training.stopwatch import Stopwatch

Result = TypeVar("Result")


class Supervisor:
    """The owner of one step, its facts and its plan. Nothing else changes a plan during a call."""

    facts: Facts
    plan: Plan
    step: Step

    def __init__(
        self,
        model: keras.Model,
        engine: Engine,
        workload: Workload,
        hardware: Hardware,
        request: Request,
        stopwatch: Stopwatch,
    ) -> None:
        self._model, self._engine, self._workload = model, engine, workload
        self._hardware, self._request, self._stopwatch = hardware, request, stopwatch
        self._warned: set[Finding | str] = set()
        # Keras traces a step when it first runs, so until then it sees every change.
        self._untraced = self._function is None
        if self._untraced:
            reuse.forget(model, workload.mode)
        self._unbuilt = UnbuiltOptimizers(model, workload.mode)
        with stopwatch.on("compile"):
            self._build_first()
        self._note_model()
        # The data is about to be laid out on these devices.
        self._request = replace(request, keep=self.plan.topology)

    def recompiled(self) -> bool:
        """Return whether the model was recompiled, or Keras's function for the step replaced."""
        return not same_objects(self._marks, retrace_keys(self._model, self._workload.mode))

    def may_be_outdated(self) -> bool:
        """Return False if `rebuild_if_stale` has nothing to do. Cheap enough for every batch."""
        return self._untraced or self._function is not self._known_function

    def rebuild_if_stale(self) -> bool:
        """Rebuild the step if Keras would now retrace it. Return whether it was rebuilt."""
        model, recompiled = self._model, self.recompiled()
        thawed = self._untraced and not same_objects(self._trainable, model.trainable_variables)
        if recompiled or thawed:
            self.step.release()
            with self._unbuilt.built_again() if thawed else nullcontext():
                self._unbuilt = UnbuiltOptimizers(model, self._workload.mode)
                self.rebuild()
            self._untraced = True
        if self._function is None:
            reuse.make_function(model, self._workload.mode)
        self._note_model()
        return recompiled or thawed

    def retrace_on_first_step(self) -> None:
        """Make the first chunk retrace the step, since callbacks have run after its inspection."""
        if not self._untraced:
            return
        if forget := getattr(self.step, "forget_traces", None):
            forget()
        elif self.plan.backend == "tensorflow" and not self.facts.traits.eager:
            # A step for the mesh is lowered as it is built. JAX's own are traced as they first run.
            reuse.forget(self._model, self._workload.mode)
            self.rebuild()

    def rebuild(self) -> None:
        """Rebuild the step, after a callback has compiled the model or moved its variables."""
        with self._stopwatch.on("compile"):
            known = self.facts
            facts = replace(
                self._inspect(), ran_out_at=known.ran_out_at, xla_refused=known.xla_refused
            )
            self._build(*self._decide(facts))

    def run(self, attempt: Callable[[Step], Result], batch_rows: int) -> Result:
        """Call `attempt(step)`. If XLA refuses the step or memory runs out, replan and retry."""
        refusal, self._untraced = None, False
        while True:
            try:
                result = attempt(self.step)
                break
            except XlaRefused as error:
                if self.facts.xla_refused or not self.plan.xla:
                    raise
                refusal = " ".join(str(error).split())[:300]
                recover = self._do_without_xla
            except OutOfMemory as error:
                rows = self.plan.rows_a_device(batch_rows)
                rows = min(rows, self.plan.micro_batch_size or rows)
                if obstacle := self._retry_obstacle(rows, error):
                    if error.worth_trying:
                        continue
                    raise self._out_of_memory(rows, obstacle) from error.__cause__
                recover = partial(self._take_fewer_rows, rows, error.worth_trying)
            # Outside the handlers, whose tracebacks hold on to the failed step's memory.
            self.step.release()
            with self._stopwatch.on("compile"):
                recover()
        if refusal is not None:  # only now is it known that XLA was to blame
            warn(
                "XLA cannot compile this model's step, so it runs without; the result is the same. "
                f"Set `model.supports_jit = False` to skip the attempt. XLA says: {refusal}"
            )
        return result

    @property
    def _function(self) -> object:
        return getattr(self._model, f"{self._workload.mode}_function")

    def _note_model(self) -> None:
        self._marks = retrace_keys(self._model, self._workload.mode)
        self._known_function, self._trainable = self._function, self._model.trainable_variables

    def _inspect(self) -> Facts:
        mode, source, _ = self._workload
        if mode == "train" and (worker := current_worker()):
            worker.refuse_to_train_shared(self._model.trainable_variables)
        traits = self._engine.inspect(self._workload)
        return inspect_model(self._model, mode, source.example, source.rows_a_batch, traits)

    def _decide(self, facts: Facts) -> tuple[Facts, Plan]:
        hardware, request, workload = self._hardware, self._request, self._workload
        require_stages(facts, request)
        facts = complete_facts(
            hardware,
            facts,
            request,
            lambda facts: with_profile(facts, self._model, workload.mode, workload.source.example),
            partial(self._engine.split_facts, workload),
        )
        plan = decide(hardware, facts, request)
        if plan.fits is False:
            raise refusal_for_size(hardware, facts, request, load_catalogue().machines.values())
        return facts, plan

    def _build_first(self) -> None:
        facts, plan = self._decide(self._inspect())
        try:
            self._build(facts, plan)
        except XlaRefused:  # a step for the mesh is lowered as it is built
            if not self._request.leaves_choice or self._hardware.reached == "TPU":
                raise
            self._do_without_xla()

    def _build(self, facts: Facts, plan: Plan) -> None:
        for warning in plan_warnings(self._hardware, facts, self._request, plan):
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)
        self.facts, self.plan = facts, plan
        self.step = self._engine.build(self._workload, plan)

    def _do_without_xla(self) -> None:
        self._build(*self._decide(replace(self.facts, xla_refused=True)))

    def _take_fewer_rows(self, rows: int, worth_trying: bool) -> None:
        facts, plan = self._decide(replace(self.facts, ran_out_at=rows))
        if plan.micro_batch_size is None:
            if worth_trying:
                return
            cannot = "This model cannot work a batch in micro-batches: lower batch_size."
            raise self._out_of_memory(rows, cannot)
        warn(
            f"A device has no room for a {facts.mode} step on {rows} rows at once, so it now works "
            f"on {plan.micro_batch_size}; no step is lost. To start so, pass micro_batch_size="
            f"{plan.micro_batch_size}."
        )
        self._build(facts, plan)

    def _retry_obstacle(self, rows: int, error: OutOfMemory) -> str | None:
        obstacle = retry_obstacle(self.facts, self._request, self.plan, rows)
        if error.unharmed:
            return obstacle
        fix = obstacle or f"Pass micro_batch_size={-(-rows // 2)}."
        return f"The step was broken off midway, so reload the model. {fix}"

    def _out_of_memory(self, rows: int, fix: str) -> OutOfMemory:
        return OutOfMemory(
            f"A device ran out of memory in a {self.facts.mode} step on {rows} rows at once. "
            f"{fix} `tfdist.plan(model)` shows what takes the memory."
        )
