"""Building and running a TensorFlow model's steps on a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Block
from tfdist.data.limits import Limit
from tfdist.engines import reuse
from tfdist.engines.base import Workload
from tfdist.engines.mesh.mesh import Mesh
from tfdist.engines.mesh.programs import Programs
from tfdist.engines.mesh.state import State
from tfdist.engines.mesh.steps import MeshStep
from tfdist.engines.tf import placement
from tfdist.engines.tf.bridge.draws import state_of_draws
from tfdist.engines.tf.bridge.internals import with_64_bits
from tfdist.engines.tf.bridge.lowering import LoweredStep
from tfdist.engines.tf.bridge.state import CopiedState, LazyShardedState
from tfdist.engines.tf.programs import Specs
from tfdist.engines.tf.survey import GraphSurvey
from tfdist.hardware.description import Hardware
from tfdist.model.state import state_of
from tfdist.planning.plan import Plan, Topology


class Bridge:
    """The mesh of one call, and how its steps hold their state there."""

    def __init__(self, model: keras.Model, hardware: Hardware, topology: Topology) -> None:
        self._model, self._hardware = model, hardware
        self.mesh = Mesh.of(topology.devices, topology.ranks > 1, with_64_bits)
        self._state: State = (LazyShardedState if topology.strategy == "sharded" else CopiedState)(
            self.mesh
        )
        # Once a step prepares its batches on the host, the call's data stays there.
        self.keeps_data_on_host = False

    def place(self, arrays: Any, row_axis: int | None) -> Any:
        return arrays if self.keeps_data_on_host else self.mesh.place(arrays, row_axis)

    def build(
        self,
        workload: Workload,
        plan: Plan,
        survey: GraphSurvey,
        first_specs: Specs,
        open_rows: bool,
    ) -> BridgedStep:
        """Build the step, or raise `XlaRefused` if it cannot be lowered for its first batch."""
        model, mode, example = self._model, workload.mode, workload.source.example
        draws = state_of_draws(model) if survey.uses_tf_random else None
        rows = plan.micro_batch_size and plan.micro_batch_size * plan.replicas
        key = "bridged", plan.devices, plan.ranks, plan.strategy == "sharded", rows, example.layout
        if plan.strategy == "sharded":
            placement.refuse_to_split_scoped(model, plan)
        else:
            placement.unsplit(list(state_of(model, mode).values()))
        # Untracked lazy variables need memory too, such as those of a model that the loss calls.
        placement.unsplit([each.owner() for each in survey.untracked if hasattr(each, "owner")])
        lowered, programs = reuse.recall(model, mode, key) or (
            LoweredStep(model, mode, self.mesh, draws, rows),
            None,
        )
        graph = lowered.begin_call(example, first_specs, open_rows)
        is_composite = survey.has_ragged_or_sparse
        if on_host := graph.has_host_part or is_composite:
            prepared = lowered.prepare(example)
            prepared.y.graph.lower(prepared.x, prepared.y.sizes)
        else:
            graph.lower([spec for spec in first_specs if spec is not None])
        self.keeps_data_on_host |= on_host
        self._state.lay_out(model)
        if programs is None:
            extremes = survey.trains_through_extreme and mode == "train"
            programs = Programs(
                lowered, self.mesh, self._state.slots(lowered.variables), lambda _: extremes
            )
            programs.shares = not on_host  # its batches then refer to the model's own graph
            reuse.keep(model, mode, key, (lowered, programs))
        step = BridgedStep(model, plan, lowered, self._state, programs, self._hardware, on_host)
        # Inside an XLA loop, a CPU's convolutions are many times slower.
        slow_in_loop = survey.has_convolutions and self.mesh.platform == "cpu"
        step.loops = mode != "predict" and not (slow_in_loop or on_host)
        step.limits = survey.checks.limits
        step.extra_variables = survey.untracked_by_name | (
            {} if draws is None else {"draws": draws}
        )
        return step


class BridgedStep(MeshStep):
    def __init__(
        self,
        model: keras.Model,
        plan: Plan,
        lowered: LoweredStep,
        state: State,
        programs: Programs,
        hardware: Hardware,
        prepares_on_host: bool,
    ) -> None:
        super().__init__(
            plan, lowered.variables, lowered.constant, state, programs, hardware.device_memory
        )
        self._model, self._lowered, self._mesh = model, lowered, programs.mesh
        self._prepares_on_host = prepares_on_host
        self.loops = False
        self.limits: Sequence[Limit] = ()
        self.wants = "whole" if prepares_on_host else "even share"

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        if self._prepares_on_host:
            block = Block(self._mesh.place(self._lowered.prepare(block.table), 0))
        elif isinstance(block.table.arrays()[0], np.ndarray):  # for another step's sake
            axis = 0 if block.order is None else 1 if block.order.ndim == 1 else None
            table, order = self._mesh.place(block.table, axis), self._mesh.place(block.order)
            block = replace(block, table=table, order=order)
        return super().run(block, start, stop, halt_on_nan)
