"""The TensorFlow engine, which turns a model and a strategy into steps that are ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.data.source import Source
from tfdist.engines import reuse
from tfdist.engines.base import Step, Workload
from tfdist.engines.deferral import deferring_if_large
from tfdist.engines.tf import placement, tpu_system
from tfdist.engines.tf.bridge.trial import open_bridge
from tfdist.engines.tf.gpu_kernels import gathers_on_gpu
from tfdist.engines.tf.linkage import jit_findings, turn_jit_off
from tfdist.engines.tf.programs import (
    Signatures,
    Specs,
    batch_specs,
    keras_leaves_rows_open,
    with_rows,
)
from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.facts import facts_of
from tfdist.engines.tf.replicas.launching import Replicas
from tfdist.engines.tf.replicas.mirrored import MirroredReplicas
from tfdist.engines.tf.replicas.ranks import RankReplicas
from tfdist.engines.tf.replicas.step import ReplicaStep
from tfdist.engines.tf.replicas.tpu import TpuReplicas
from tfdist.engines.tf.replicas.tracing import traced_step
from tfdist.engines.tf.scopes import as_on_one_device, is_from_scope, refuse_mixed_scopes
from tfdist.engines.tf.steps import CompiledStep, EagerStep
from tfdist.engines.tf.strategies import find_strategy
from tfdist.engines.tf.survey import GraphSurvey, build_in_scope, survey_step
from tfdist.engines.tf.tensors import to_tensor
from tfdist.errors import warn, warn_or_raise
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import Mode, build_optimizer, has_own_step, jit_obstacle
from tfdist.model.demands import requirements_without_trace
from tfdist.model.forward import is_seed
from tfdist.model.internals import all_optimizers, each_replaced
from tfdist.model.lazy import lazy
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.rows.fusions import needed_whole
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy
from tfdist.planning.facts import StepTraits
from tfdist.planning.plan import Plan, Topology
from tfdist.planning.reasons import Reason, Why
from tfdist.planning.splitting import SplitFacts
from tfdist.planning.step_checks import NO_COMPRESSION, DeviceRequirements, check_step
from tfdist.planning.strategy import choose_strategy

if TYPE_CHECKING:
    from tfdist.engines.tf.bridge.steps import Bridge


def split_facts(
    model: keras.Model, mode: Mode, example: Batch, rows: int, replicas: int
) -> SplitFacts:
    """Analyse how the step of the planner's copy of a model splits, for a batch of `rows` rows.

    Its trace leaves out the optimizers' updates, which are half of the ops and are never split.
    """

    def keep_gradients(apply: Any, gradients: Any, *arguments: Any) -> None:
        for part in tf.nest.flatten(list(gradients), expand_composites=True):
            if part is not None:
                needed_whole(part)

    specs = with_rows(_specs(example), rows)
    with each_replaced(all_optimizers(model), "apply", keep_gradients):
        trace = traced_step(model, mode, example, specs, xla=False, purpose="planning")
    return facts_of(trace, specs, replicas, f"{mode}_step")


class TensorFlowEngine:
    def __init__(
        self, model: keras.Model, hardware: Hardware, strategy: Any, compression: str | None
    ) -> None:
        self._model, self._hardware = model, hardware
        self.requested, self._adopted = find_strategy(model, hardware, strategy)
        self._offered = choose_strategy(hardware, self.requested)
        self._compression = compression if self._offered.ranks > 1 else None
        if self._compression and self._offered.bridged:
            warn(NO_COMPRESSION)
        self._on_tpu = self._offered.strategy == "tpu" and not self._offered.bridged
        self._bridge: Bridge | None = None
        if self._on_tpu and not self._adopted:  # starting it may fail, and wipes its memory
            tpu_system.local_strategy()
        self._needs_repair = jit_findings(model, hardware)
        warn_or_raise(self._needs_repair)

    def repair(self) -> None:
        if self._needs_repair:
            turn_jit_off(self._model)

    def place(self, topology: Topology, arrays: Any, row_axis: int | None = None) -> Any:
        if topology.bridged and not self._eager:
            return self._bridge_for(topology).place(arrays, row_axis)
        device = (
            topology.devices[0] if topology.strategy == "single" else self._hardware.first_device
        )

        def place(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array
            tensor = to_tensor(array)
            if is_cpu(device) or not gathers_on_gpu(tensor.dtype):
                return tensor
            with tf.device(device):
                return tf.identity(tensor)

        return tf.nest.map_structure(place, arrays)

    def can_hold(self, example: Batch) -> bool:
        if self._bridge:
            return not self._bridge.keeps_data_on_host
        # A table that stays on the host would be copied whole for each run of an XLA loop.
        dtypes = (spec.dtype for spec in _specs(example) if spec is not None)
        return is_cpu(self._hardware.first_device) or all(map(gathers_on_gpu, dtypes))

    def inspect(self, workload: Workload) -> StepTraits:
        model, mode, example = self._model, workload.mode, workload.source.example
        if mode == "train":
            refuse_mixed_scopes(model)
        if self._eager:
            if is_from_scope(model):
                build_in_scope(model, mode, example, _specs(example))
            warn_or_raise(
                check_step(
                    DeviceRequirements(eager=str(self._eager)), self._offered, self._hardware
                )
            )
            return StepTraits(eager=self._eager, split_by=placement.split_by(model))
        survey = self._survey(workload)
        return StepTraits(
            xla_obstacle=survey.xla_obstacle or jit_obstacle(model),
            convolutions=survey.has_convolutions,
            extremes=survey.trains_through_extreme,
            checks_data=survey.checks.others,
            draws_random=any(map(is_seed, model.variables)) or bool(survey.untracked),
            host_layers=survey.host_layers,
            split_by=placement.split_by(model),
        )

    def split_facts(self, workload: Workload, replicas: int) -> SplitFacts:
        model, (mode, source, _) = self._model, workload
        specs = _first_specs(source)
        traced = Signatures().find(specs, self._open_rows(workload))
        # The plan has not yet placed the lazy variables, so tracing must not allocate them.
        with lazy() if any(map(is_lazy, state_of(model, mode).values())) else nullcontext():
            trace = traced_step(model, mode, source.example, traced, xla=False)
        return facts_of(trace, specs, replicas, f"{mode}_step")

    def build(self, workload: Workload, plan: Plan) -> Step:
        model, (mode, source, prefix) = self._model, workload
        if self._eager:
            placement.place_variables(model, mode, plan, source.example)
            return EagerStep(model, mode, plan, self._hardware, source.example, prefix)
        survey = self._survey(workload)
        if plan.bridged:
            shapes = _first_specs(source), self._open_rows(workload)
            return self._bridge_for(plan).build(workload, plan, survey, *shapes)
        self._bridge = None
        placement.place_variables(model, mode, plan, source.example)
        variables = [
            tf_variable_of(each) for each in state_of(model, mode).values() if not is_lazy(each)
        ]
        key = plan, self._adopted, self._compression
        if (step := reuse.recall(model, mode, key, variables)) is None:
            step = self._compiled_step(mode, plan, survey)
            step.extra_variables = survey.untracked_by_name
            reuse.keep(model, mode, key, step, variables)
        takes_share = plan.ranks > 1 and not (survey.has_text or survey.has_ragged_or_sparse)
        step.wants = "even share" if takes_share else "whole"
        step.begin_call(_first_specs(source), self._open_rows(workload), survey.checks.limits)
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

    def _bridge_for(self, topology: Topology) -> Bridge:
        if self._bridge is None:
            self._bridge = open_bridge(self._model, self._hardware, topology)
        return self._bridge

    def _compiled_step(self, mode: Mode, plan: Plan, survey: GraphSurvey) -> CompiledStep:
        model, float16 = self._model, self._compression == "float16"
        # Inside an XLA loop, a CPU's convolutions are many times slower still.
        xla_loops = not (survey.has_convolutions and is_cpu(plan.devices[0]))
        replicas: Replicas
        if plan.strategy == "tpu":
            replicas = TpuReplicas(self._adopted or tpu_system.local_strategy())
        elif plan.ranks > 1:
            replicas = RankReplicas(plan, mode, float16)
        elif plan.replicas == 1 and not (plan.micro_batch_size or is_from_scope(model)):
            at_home = plan.devices == (self._hardware.first_device,)
            return CompiledStep(
                model, mode, plan, xla_loops, None if at_home else Copies(plan.devices)
            )
        else:
            devices = plan.devices[:1] if plan.strategy == "pipeline" else plan.devices
            replicas = MirroredReplicas(devices, copies_variables=plan.strategy != "pipeline")
        return ReplicaStep(model, mode, plan, xla_loops, replicas, float16)

    def _open_rows(self, workload: Workload) -> bool:
        may_differ = workload.mode != "predict" and not workload.source.even
        return may_differ and keras_leaves_rows_open(self._model)

    def _survey(self, workload: Workload) -> GraphSurvey:
        model, hardware, (mode, source, prefix) = self._model, self._hardware, workload
        example, key = source.example, (self._offered, source.example.layout)
        kept: GraphSurvey | None = reuse.recall(model, mode, key)
        if kept is not None:
            return kept
        specs, scoped = _specs(example), is_from_scope(model)
        if scoped:
            build_in_scope(model, mode, example, specs)
        demands = requirements_without_trace(model, source)
        # Looking up XLA's kernels takes time, so it is done only where it may matter.
        on_mesh = self._offered.bridged or bool(demands.text and not hardware.mesh_obstacle)
        wanted = demands if on_mesh or self._on_tpu or not hardware.xla_linked else None
        with nullcontext() if scoped else deferring_if_large(model, hardware, self._offered):
            with as_on_one_device(model):
                survey = survey_step(model, mode, example, specs, prefix, wanted, on_mesh)
            warn_or_raise(check_step(demands, self._offered, hardware))
            if mode == "train" and not has_own_step(model, mode):
                build_optimizer(model)
        reuse.keep(model, mode, key, survey)
        return survey


def _specs(example: Batch) -> Specs:
    tensors = example.map(lambda a: to_tensor(a) if isinstance(a, np.ndarray) else a)
    return batch_specs(Block(tensors))


def _first_specs(source: Source) -> Specs:
    """Describe the first global batch, of which the example may be one rank's part."""
    specs, rows = _specs(source.example), source.rows_a_batch
    return specs if rows == source.example.rows else with_rows(specs, rows)
