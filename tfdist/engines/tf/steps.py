"""Running a block: picking the program for its shape, and getting by where XLA fails."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.data.limits import Limit
from tfdist.engines.base import Step
from tfdist.engines.exchange import time_exchange
from tfdist.engines.tf import placement
from tfdist.engines.tf.following import following_the_data
from tfdist.engines.tf.linkage import naming_who_forces_xla
from tfdist.engines.tf.mirrored import round_trip
from tfdist.engines.tf.programs import (
    Signatures,
    Specs,
    Variant,
    batch_specs,
    call_program,
    compile_program,
    nesting_of,
    rows_of,
    to_host,
    trace,
)
from tfdist.engines.tf.replica_protocol import Replicas
from tfdist.engines.tf.retrying import Snapshot, updating_last
from tfdist.engines.tf.scopes import is_from_scope, outside_any_scope
from tfdist.engines.tf.split_step import SplitStep
from tfdist.engines.tf.stages import CannotCut
from tfdist.errors import OutOfMemory, XlaRefused, warn
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import Mode, keras_step, resets_as_keras_does
from tfdist.model.refusal import DATA_ERRORS, refusal
from tfdist.planning.plan import Plan

# XLA compiles each shape anew. A first, a usual and a last batch size get that; others do not.
_XLA_SHAPES_A_CALL = 3


class EagerStep(Step):
    """For `run_eagerly=True`: the model's own step, batch by batch."""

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
        """The step works on the model's own variables."""


class CompiledStep(Step):
    """A step and its programs. It outlives a call, so it must not keep the model alive."""

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        plan: Plan,
        split: tuple[SplitStep, Replicas] | None,
        xla_loops: bool,
    ) -> None:
        self.plan = plan
        self.loops = mode != "predict"
        self._model: Callable[[], keras.Model] = weakref.ref(model)
        self._mode, self._split, self._xla_loops = mode, split, xla_loops
        self._signatures = Signatures()
        self._programs: dict[Variant, Any] = {}
        self._first_specs: Specs = ()
        self._open_rows = False
        self._xla_specs: set[Specs] = set()
        self._variants: dict[Any, Variant] = {}
        self._moves = placement.moves()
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
        self._first_specs, self._xla_specs = first_specs, set()
        self._variants.clear()
        self._moves = placement.moves()

    def exchange_seconds(self, values: int) -> float | None:
        devices = self.plan.devices
        if self._split is None or self._split[1].count == 1:
            return None if len(devices) > 1 else 0.0
        with outside_any_scope():
            return time_exchange(devices, values, partial(round_trip, devices))

    def outdated(self) -> bool:
        return self._moves != placement.moves()

    def reset_metrics(self) -> None:
        (self._reset or self._model().reset_metrics)()

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        tensors = [block.order, *keras.tree.flatten(block.table)]
        layout = (self.plan.xla, block.varying, *map(_layout, tensors))
        largest = False
        if layout not in self._variants:
            self._variants[layout] = self._variant(block)
            values = _values(batch_specs(block))
            largest, self._most_values = values > self._most_values, max(values, self._most_values)
        variant = self._variants[layout]
        program = self._programs.get(variant)
        if program and not largest:
            try:
                return call_program(program, block, start, stop, halt_on_nan)
            except tf.errors.ResourceExhaustedError as error:
                raise OutOfMemory(unharmed=self._mode == "predict") from error

        try:
            program = program or self._compile(block, variant)
        except Exception as error:
            if not variant.split or self._split is None:
                raise
            self._stop_splitting(error)
            return self.run(block, start, stop, halt_on_nan)
        # A step that may fail runs alone, so that it can be undone.
        before = Snapshot(self._model(), self._mode == "train", [*self.extra_variables.values()])
        try:
            result = call_program(program, block, start, start + 1, halt_on_nan)
        except tf.errors.ResourceExhaustedError as error:
            self._most_values = 0
            self._variants.clear()
            raise OutOfMemory(unharmed=before.restore()) from error
        except tf.errors.OpError as error:
            if not variant.xla:
                raise
            before.restore()  # XLA fails before any weight changes, but not before the loss counts
            raise XlaRefused(error.message) from error
        self._programs[variant] = program
        return result

    def release(self, together: bool = True) -> None:
        """The step works on the model's own variables."""

    def trace_failure(self, example: Batch) -> Exception | None:
        """Why the split step cannot be traced, for callers that must know before the first step."""
        variant = Variant(nesting_of(example), batch_specs(Block(example)), 0, True, None)
        try:
            self._compile(Block(example), variant)
        except Exception as error:
            return error
        return None

    def _compile(self, block: Block, variant: Variant) -> Any:
        self.compilations += 1
        model, step, pooled = self._model, self._step(variant), self.plan.pools_by_weight
        # XLA takes all its memory before it changes anything.
        may_stop_midway = self._mode == "train" and (pooled or not variant.xla)

        def placed_step(batch: Batch) -> Any:
            with ExitStack() as contexts:
                if pooled:
                    contexts.enter_context(following_the_data())
                if may_stop_midway and self.plan.ranks == 1:
                    contexts.enter_context(updating_last(model()))
                return step(batch)

        with outside_any_scope():
            return compile_program(placed_step, block.table, variant)

    def _stop_splitting(self, error: Exception) -> None:
        """Seen where a seed or BatchNormalization is updated inside a `cond` or a loop."""
        assert self._split is not None
        warn(f"The {self._mode} step runs on one device, because {untraceable(error)}.")
        self._split = None
        self._variants.clear()

    def _variant(self, block: Block) -> Variant:
        specs = batch_specs(block)
        # A batch with fewer rows than replicas runs whole, so no replica is ever empty.
        split = self._split is not None and rows_of(specs) >= self._split[1].count
        xla: Any = None
        spans_devices = self.plan.pools_by_weight and not split
        if not spans_devices and self._wants_xla(specs, looped=block.order is not None):
            xla = "parts" if split else "loop" if self._xla_loops else "step"
        return Variant(
            nesting=nesting_of(block.table),
            specs=self._signatures.find(specs, self._open_rows),
            order_rank=0 if block.order is None else block.order.shape.rank,
            split=split,
            xla=xla,
        )

    def _wants_xla(self, specs: Specs, looped: bool) -> bool:
        if not self.plan.xla:
            return False
        if specs == self._first_specs or specs in self._xla_specs:
            return True
        # On a CPU, an epoch's one short batch never earns back its compilation.
        pays = looped or not is_cpu(self.plan.devices[0])
        same_lengths = _row_shapes(specs) == _row_shapes(self._first_specs)
        if pays and same_lengths and len(self._xla_specs) + 1 < _XLA_SHAPES_A_CALL:
            self._xla_specs.add(specs)
        return specs in self._xla_specs

    def _step(self, variant: Variant) -> Callable[[Batch], Any]:
        model, mode, split = self._model, self._mode, self._split
        if split is not None and variant.split:
            step, replicas = split
            return lambda batch: step(model(), batch, replicas, xla=variant.xla == "parts")
        return lambda batch: keras_step(model(), mode, batch)


def untraceable(error: Exception) -> str:
    if isinstance(error, CannotCut):
        return str(error)
    return f"the step cannot be traced for a replica ({type(error).__name__})"


def _values(specs: Specs) -> int:
    return sum(math.prod(size or 1 for size in spec.shape) for spec in specs if spec)


def _reset_metrics(model: Callable[[], keras.Model]) -> None:
    model().reset_metrics()


def _layout(tensor: Any) -> Any:
    return None if tensor is None else (tuple(tensor.shape), tensor.dtype)


def _row_shapes(specs: Specs) -> list[Any]:
    return [spec and spec.shape[1:] for spec in specs]
