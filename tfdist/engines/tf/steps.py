"""Running a block: picking the program for its shape, and undoing a first step that fails."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.data.limits import Limit
from tfdist.engines import reuse
from tfdist.engines.base import Step
from tfdist.engines.tf import placement
from tfdist.engines.tf.executables import Executable
from tfdist.engines.tf.linkage import naming_who_forces_xla
from tfdist.engines.tf.programs import (
    ProgramKey,
    Signatures,
    Specs,
    batch_specs,
    call_program,
    compile_program,
    to_host,
    trace,
)
from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.tracing import Trace
from tfdist.engines.tf.retrying import Snapshot, updating_last
from tfdist.engines.tf.scopes import is_from_scope, outside_any_scope
from tfdist.errors import InputError, OutOfMemory, XlaRefused
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import Mode, keras_step, resets_as_keras_does
from tfdist.model.refusal import DATA_ERRORS, refusal
from tfdist.planning.plan import Plan

# XLA compiles each shape anew. A first, a usual and a last batch size get that; others do not.
_USUAL_SHAPES_A_CALL = 3


class EagerStep(Step):
    """The model's own step, run eagerly batch by batch, for `run_eagerly=True`."""

    loops = False
    limits: Sequence[Limit] = ()
    compilations = 0

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        plan: Plan,
        hardware: Hardware,
        example: Batch,
        prefix: str,
    ) -> None:
        self._model, self._mode, self.plan, self._hardware = model, mode, plan, hardware
        self._unproven: tuple[Batch, str] | None = example, prefix

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        unproven, self._unproven = self._unproven, None
        try:
            with outside_any_scope(), naming_who_forces_xla(self._model, self._hardware):
                return stop, to_host(keras_step(self._model, self._mode, block.table))
        except (*DATA_ERRORS, tf.errors.OpError) as error:
            if unproven is None:
                raise
            raise refusal(self._model, *unproven, error)  # noqa: B904  # it sets its own cause

    def release(self, together: bool = True) -> None:
        """Do nothing, since the step works on the model's own variables."""


class CompiledStep(Step):
    """The model's own step on one device. It outlives a call, so must not keep the model alive."""

    def __init__(
        self, model: keras.Model, mode: Mode, plan: Plan, xla_loops: bool, copies: Copies | None
    ) -> None:
        """Set up the step. `copies` holds the variables if the model's own are on other devices."""
        self.plan, self._copies = plan, copies
        self.loops = mode != "predict"
        self._model: Callable[[], keras.Model] = weakref.ref(model)
        self._mode, self._xla_loops = mode, xla_loops
        self._signatures = Signatures()
        self._programs: dict[ProgramKey, Any] = {}
        self._open_rows = False
        self._usual_specs: list[Specs] = []
        self._variants: dict[Any, ProgramKey] = {}
        self._placement_version = placement.placement_version()
        self._most_values = 0
        self.compilations = 0
        self.limits: Sequence[Limit] = ()
        # Eager resets cost a small model more than ten steps. A user's own may need Python.
        self._reset: Any = None
        if mode != "predict" and resets_as_keras_does(model) and not is_from_scope(model):
            self._reset = trace(partial(_reset_metrics, self._model), [])

    def begin_call(self, first_specs: Specs, open_rows: bool, limits: Sequence[Limit]) -> None:
        self._open_rows, self.limits = open_rows, limits
        self._signatures.find(first_specs, open_rows)
        self._usual_specs = [first_specs]
        self._variants.clear()
        self._placement_version = placement.placement_version()

    def forget_traces(self) -> None:
        """Drop the trace that the plan was made from, so that programs get one of their own."""
        reuse.forget(self._model(), self._mode, Trace)

    def outdated(self) -> bool:
        return self._placement_version != placement.placement_version()

    def reset_metrics(self) -> None:
        self.release()
        (self._reset or self._model().reset_metrics)()

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        tensors = [block.order, *keras.tree.flatten(block.table)]
        layout = (type(block.table.x), *map(_layout, tensors))
        largest = False
        if layout not in self._variants:
            self._variants[layout] = self._variant(block)
            values = _values(batch_specs(block))
            largest, self._most_values = values > self._most_values, max(values, self._most_values)
        variant = self._variants[layout]
        program = self._programs.get(variant)
        if program and not largest:
            self._from_model()
            try:
                return call_program(program, block, start, stop, halt_on_nan)
            except tf.errors.ResourceExhaustedError as error:
                raise OutOfMemory(unharmed=self._mode == "predict") from error

        if program is None:
            self.compilations += 1
            with outside_any_scope():
                traced = compile_program(self._step(block.table, variant), block.table, variant)
                program = self._executable(traced)
        # A step that may fail runs alone, so that it can be undone.
        self._to_model()
        before = Snapshot(self._model(), self._mode == "train", [*self.extra_variables.values()])
        if variant.xla == "stages" and not self._programs:
            before.take_fingerprints()
        try:
            self._from_model()
            result = call_program(program, block, start, start + 1, halt_on_nan)
        except tf.errors.ResourceExhaustedError as error:
            self._most_values = 0
            self._variants.clear()
            self._to_model(discard=True)
            raise OutOfMemory(unharmed=before.restore()) from error
        except tf.errors.OpError as error:
            if not variant.xla:
                raise
            self._to_model(discard=True)
            # One XLA program fails before any weight changes, but not before the loss counts.
            if not before.restore() and variant.xla == "stages":
                raise InputError(
                    "XLA refused a part of the step after another part had changed the model. "
                    "Reload the model, and set `model.supports_jit = False`."
                ) from error
            raise XlaRefused(error.message) from error
        self._programs[variant] = program
        return result

    def sync_for_reading(self) -> None:
        if self._copies:
            self._copies.pull(briefly=True)

    def release(self, together: bool = True) -> None:
        if self._copies:
            self._copies.pull()

    def _from_model(self) -> None:
        """Update the programs' copies of the variables from the model, if there are copies."""
        if self._copies:
            self._copies.push()

    def _to_model(self, discard: bool = False) -> None:
        """Write the copies' state to the model's own variables, or `discard` it."""
        if self._copies:
            (self._copies.discard if discard else self._copies.pull_read_only)()

    def _executable(self, traced: Any) -> Any:
        executable = Executable(traced)
        if self._copies:
            self._copies.add(executable.variables, executable.variables)
            executable.move(self.plan.devices[0], partial(self._copies.at, place=0))
        return executable

    def _variant(self, block: Block) -> ProgramKey:
        specs = batch_specs(block)
        variant = ProgramKey.of(block, self._signatures.find(specs, self._open_rows))
        if not self._wants_xla(specs, looped=block.order is not None):
            return variant
        return replace(variant, xla="loop" if self._xla_loops else "step")

    def _is_usual(self, specs: Specs) -> bool:
        """Return whether batches of this shape are worth a program of their own."""
        known = self._usual_specs
        same_lengths = _row_shapes(specs) == _row_shapes(known[0])
        if specs not in known and same_lengths and len(known) < _USUAL_SHAPES_A_CALL:
            known.append(specs)
        return specs in known

    def _wants_xla(self, specs: Specs, looped: bool) -> bool:
        # On a CPU, an epoch's one short batch never earns back its compilation.
        pays = looped or specs == self._usual_specs[0] or not is_cpu(self.plan.devices[0])
        return self.plan.xla and pays and self._is_usual(specs)

    def _step(self, like: Batch, variant: ProgramKey) -> Callable[[Batch], Any]:
        model, mode = self._model, self._mode
        # XLA takes all its memory before it changes anything.
        may_stop_midway = mode == "train" and not variant.xla

        def step(batch: Batch) -> Any:
            with updating_last(model()) if may_stop_midway else nullcontext():
                return keras_step(model(), mode, batch)

        return step


def _values(specs: Specs) -> int:
    return sum(math.prod(size or 1 for size in spec.shape) for spec in specs if spec)


def _reset_metrics(model: Callable[[], keras.Model]) -> None:
    model().reset_metrics()


def _layout(tensor: Any) -> Any:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)


def _row_shapes(specs: Specs) -> list[Any]:
    return [spec and spec.shape[1:] for spec in specs]
