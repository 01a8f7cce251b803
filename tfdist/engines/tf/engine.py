"""From a model and a strategy to steps that are ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.engines import reuse
from tfdist.engines.base import Step, Workload
from tfdist.engines.deferral import deferring_if_large
from tfdist.engines.tf import placement
from tfdist.engines.tf.assembly import Assembly
from tfdist.engines.tf.linkage import jit_findings, turn_jit_off
from tfdist.engines.tf.programs import Specs, batch_specs, keras_leaves_rows_open
from tfdist.engines.tf.scopes import is_from_scope, refuse_mixed_scopes, unscoped
from tfdist.engines.tf.steps import EagerStep
from tfdist.engines.tf.strategies import find_strategy, strategy_for
from tfdist.engines.tf.survey import Survey, build_in_scope, survey_step
from tfdist.engines.tf.tensors import to_tensor
from tfdist.errors import act_on
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import Mode, build_optimizer, has_own_step, jit_obstacle
from tfdist.model.demands import evident_demands
from tfdist.model.footprint import variable_bytes
from tfdist.model.forward import is_seed
from tfdist.model.lazy_tf import held
from tfdist.planning.facts import StepTraits
from tfdist.planning.plan import Plan, Topology
from tfdist.planning.reasons import Reason, Why
from tfdist.planning.splitting import SplitFacts, Unproven
from tfdist.planning.step_checks import Demands, check_step
from tfdist.planning.strategy import choose_strategy


def split_facts(
    model: keras.Model, mode: Mode, example: Batch, rows: int, replicas: int
) -> SplitFacts:
    """A stand-in for the analysis of the step's graph. `rows` are those of a global batch."""
    trained = variable_bytes(model.trainable_weights)
    own = (Unproven(type(model).__name__, f"{mode}_step"),) * has_own_step(model, mode)
    work = 1.5 * trained * rows
    return SplitFacts(work=work, share=0 if own else 1, sent_bytes=trained, unproven=own)


class TensorFlowEngine:
    def __init__(
        self, model: keras.Model, hardware: Hardware, strategy: Any, compression: str | None
    ) -> None:
        self._model, self._hardware = model, hardware
        self.requested, self._adopted = find_strategy(model, hardware, strategy)
        self._offered = choose_strategy(hardware, self.requested)
        self._compression = compression if self._offered.ranks > 1 else None
        self._on_tpu = self._offered.strategy == "tpu"
        if self._on_tpu:  # starting a TPU wipes its memory, and may fail: do that before all else
            strategy_for(self._offered, hardware, self._adopted)
        self._needs_repair = jit_findings(model, hardware)
        act_on(self._needs_repair)

    def repair(self) -> None:
        if self._needs_repair:
            turn_jit_off(self._model)

    def place(self, topology: Topology, arrays: Any, row_axis: int | None = None) -> Any:
        device = self._hardware.first_device

        def place(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array
            tensor = to_tensor(array)
            if is_cpu(device) or tensor.dtype == tf.string:
                return tensor
            with tf.device(device):
                return tf.identity(tensor)

        return tf.nest.map_structure(place, arrays)

    def can_hold(self, example: Batch) -> bool:
        # TensorFlow keeps int32 tensors on the host, and would copy the table for every batch.
        has_int32 = any(array.dtype == "int32" for array in example.arrays())
        return is_cpu(self._hardware.first_device) or not has_int32

    def inspect(self, workload: Workload) -> StepTraits:
        model, mode, example = self._model, workload.mode, workload.source.example
        if mode == "train":
            refuse_mixed_scopes(model)
        if self._eager:
            if is_from_scope(model):
                build_in_scope(model, mode, example, self._specs(example))
            act_on(check_step(Demands(eager=str(self._eager)), self._offered, self._hardware))
            return StepTraits(eager=self._eager, split_by=placement.split_by(model))
        survey, _ = self._survey(workload, self._offered.replicas > 1)
        scoped = any(isinstance(held(v), tf.distribute.DistributedValues) for v in model.variables)
        xla_obstacle = survey.xla_obstacle or jit_obstacle(model)
        return StepTraits(
            xla_obstacle=xla_obstacle or (Why.SCOPED_VARIABLES() if scoped else None),
            convolutions=survey.has_convolutions,
            extremes=survey.trains_through_extreme,
            checks_data=survey.checks.others,
            draws_random=any(map(is_seed, model.variables)) or bool(survey.untracked),
            split_by=placement.split_by(model),
        )

    def split_facts(self, workload: Workload, replicas: int) -> SplitFacts:
        example = workload.source.example
        return split_facts(self._model, workload.mode, example, example.rows, replicas)

    def build(self, workload: Workload, plan: Plan) -> Step:
        model, (mode, source, prefix) = self._model, workload
        example = source.example
        if self._eager:
            placement.settle(model, mode, plan, example)
            return EagerStep(model, mode, plan, self._hardware, example, prefix)
        strategy = strategy_for(plan, self._hardware, self._adopted)
        splits = plan.ranks > 1 or strategy is not None or bool(plan.micro_batch_size)
        survey, demands = self._survey(workload, splits)
        assembly = Assembly(
            model=model,
            mode=mode,
            plan=plan,
            must_cut=mode == "train" and self.requested == "pipeline",
            strategy=strategy,
            compression=self._compression,
            hardware=self._hardware,
            survey=survey,
            demands=demands,
            example=example,
            place=partial(self.place, plan),
        )
        variables = assembly.settle()
        key = plan, strategy, self._compression, splits and example.rows == 1
        if (step := reuse.recall(model, mode, key, variables)) is None:
            step = assembly.assemble()
            reuse.keep(model, mode, key, step, variables)
        open_rows = mode != "predict" and not source.even and keras_leaves_rows_open(model)
        step.begin_call(self._specs(example), open_rows, survey.checks.limits)
        return step

    def concatenate(self, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        if isinstance(parts[0], tf.RaggedTensor):
            return tf.concat(list(parts), axis=0)
        parts = [np.atleast_1d(part) for part in parts]
        row_shapes = np.array([part.shape[1:] for part in parts])
        varying = np.flatnonzero((row_shapes != row_shapes[0]).any(axis=0))
        if not len(varying):
            return np.concatenate(parts)
        rank = int(varying[-1]) + 1
        return tf.concat([tf.RaggedTensor.from_tensor(p, ragged_rank=rank) for p in parts], axis=0)

    @property
    def _eager(self) -> Reason | None:
        eager = self._model.run_eagerly or tf.config.functions_run_eagerly()
        return Why.RUNS_EAGERLY() if eager else None

    def _specs(self, example: Batch) -> Specs:
        return batch_specs(Block(self.place(self._offered, example)))

    def _survey(self, workload: Workload, for_split: bool) -> tuple[Survey, Demands]:
        model, hardware, (mode, source, prefix) = self._model, self._hardware, workload
        example, scoped = source.example, is_from_scope(model)
        key = self._offered, example.layout, for_split
        kept: tuple[Survey, Demands] | None = reuse.recall(model, mode, key)
        if kept is not None:
            return kept
        specs = self._specs(example)
        if scoped:
            build_in_scope(model, mode, example, specs)
        demands = evident_demands(model, source)
        wanted = demands if self._on_tpu or not hardware.xla_linked else None
        with nullcontext() if scoped else deferring_if_large(model, hardware, self._offered):
            with unscoped(model, self._on_tpu):
                survey = survey_step(model, mode, example, specs, prefix, for_split, wanted)
            act_on(check_step(demands, self._offered, hardware))
            if mode == "train" and not has_own_step(model, mode):
                build_optimizer(model)
        reuse.keep(model, mode, key, (survey, demands))
        return survey, demands
