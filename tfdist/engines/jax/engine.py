"""The JAX engine, which turns a model and a strategy into steps that are ready to run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.engines import reuse
from tfdist.engines.base import Step, Workload
from tfdist.engines.deferral import deferring_if_large
from tfdist.engines.jax.equations import rewritten
from tfdist.engines.jax.extremes import compares_with_extreme, with_barriers
from tfdist.engines.jax.half_precision import with_float32_sums
from tfdist.engines.jax.kernels import exact_kernels
from tfdist.engines.jax.micro_batch_loop import MicroBatchLoop
from tfdist.engines.jax.rows import prove_split_rules
from tfdist.engines.jax.steps import JaxStep, flat_state, pure_step
from tfdist.engines.jax.survey import JaxprSurvey, survey_step
from tfdist.engines.mesh.mesh import Mesh
from tfdist.engines.mesh.programs import Programs
from tfdist.engines.mesh.state import (
    ReplicatedState,
    ShardedState,
    State,
    is_split,
    move_related_models,
)
from tfdist.errors import HardwareError, InputError, warn, warn_or_raise
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.calls import has_own_step, jit_obstacle
from tfdist.model.demands import requirements_without_trace
from tfdist.model.forward import PureModel, new_spare_seed
from tfdist.model.micro_batches import MicroBatches, scores_by_row
from tfdist.model.splitting import SplitRules
from tfdist.planning.facts import StepTraits
from tfdist.planning.plan import Plan, Topology
from tfdist.planning.reasons import Reason, Why
from tfdist.planning.splitting import SplitFacts, Unproven
from tfdist.planning.step_checks import NO_COMPRESSION, check_step
from tfdist.planning.strategy import choose_strategy

# Keras marks these supports_jit=False for TensorFlow's sake. RandomCrop's mark holds on JAX too.
_AUGMENTATIONS = {
    keras.layers.RandomPerspective,
    keras.layers.RandomRotation,
    keras.layers.RandomShear,
    keras.layers.RandomTranslation,
    keras.layers.RandomZoom,
}


class _Holders(NamedTuple):
    """A mesh, and the two ways to hold a model's state on it. A call's steps share them."""

    mesh: Mesh
    replicated: ReplicatedState
    sharded: ShardedState


class JaxEngine:
    def __init__(
        self, model: keras.Model, hardware: Hardware, strategy: Any, compression: str | None
    ) -> None:
        if not isinstance(strategy, str | Topology):
            raise InputError(
                f"strategy is a {type(strategy).__name__}, but Keras is on JAX, where a strategy "
                'is a name. Pass "auto", "single", "mesh", "sharded" or "tpu".'
            )
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            raise HardwareError(
                "A keras.distribution.ModelParallel is set, but tfdist lays a model out by itself. "
                'Remove it and pass strategy="sharded", or train with `model.fit`.'
            )
        self._model, self._hardware = model, hardware
        self.requested: str | Topology = strategy
        self._offered = choose_strategy(hardware, strategy)
        self._eager = self._reason_to_run_eagerly()
        self._holders: dict[tuple[str, ...], _Holders] = {}
        if compression and self._offered.ranks > 1:
            warn(NO_COMPRESSION)

    def inspect(self, workload: Workload) -> StepTraits:
        self._eager = self._reason_to_run_eagerly()  # a callback may have compiled the model again
        demands = requirements_without_trace(self._model, workload.source)
        warn_or_raise(check_step(demands, self._offered, self._hardware))
        return StepTraits(
            eager=self._eager,
            convolutions=self._survey(workload).has_convolutions,
            split_by="sharded" if any(map(is_split, self._model.weights)) else None,
        )

    def split_facts(self, workload: Workload, replicas: int) -> SplitFacts:
        """Report whether micro-batches are exact. Splitting over devices needs no proof on JAX."""
        mode = workload.mode
        if has_own_step(self._model, mode):
            obstacle: Any = Unproven(type(self._model).__name__, f"{mode}_step")
        else:
            obstacle = self._split_rules(workload).obstacle
        # The step's work is counted from its profile.
        return SplitFacts(work=0, share=0 if obstacle else 1, unproven=(obstacle,) * bool(obstacle))

    def build(self, workload: Workload, plan: Plan) -> Step:
        model, mode, survey = self._model, workload.mode, self._survey(workload)
        holders, splits = self._holders_for(plan), plan.strategy == "sharded" and plan.xla
        state = holders.sharded if splits else holders.replicated
        move_related_models(model, splitting=splits)
        state.lay_out(model)
        programs = self._programs(workload, plan, state) if plan.xla else None
        # Inside an XLA loop, a CPU's convolutions are many times slower.
        slow_in_loop = survey.has_convolutions and is_cpu(plan.devices[0])
        loops = mode != "predict" and plan.xla and not slow_in_loop
        memory = self._hardware.device_memory
        return JaxStep(model, mode, plan, state, programs, loops, survey.limits, memory)

    def repair(self) -> None:
        """Do nothing, since JAX always links XLA."""

    def place(self, topology: Topology, arrays: Any, row_axis: int | None = None) -> Any:
        return self._holders_for(topology).mesh.place(arrays, row_axis)

    def can_hold(self, example: Batch) -> bool:
        return True

    def concatenate(self, parts: Sequence[Any]) -> Any:
        parts = [np.atleast_1d(part) for part in parts]
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise InputError(
                f"The batches' predictions have rows of shapes {sorted(shapes)[:3]}, and JAX has "
                "no ragged arrays to join them in. Pad the batches to one length."
            )
        return np.concatenate(parts)

    def _reason_to_run_eagerly(self) -> Reason | None:
        model = self._model
        if model.run_eagerly:
            return Why.RUNS_EAGERLY()
        if jit_obstacle(model):  # for which Keras itself has turned jit_compile off
            return jit_obstacle(model, _AUGMENTATIONS)
        # A TPU has no use without the compiler, and these strategies ask for it by name.
        needs_xla = self._hardware.reached == "TPU" or self.requested in ("mesh", "sharded")
        return None if model.jit_compile or needs_xla else Why.JIT_COMPILE_OFF()

    def _holders_for(self, topology: Topology) -> _Holders:
        # An eager step runs on one device of this process, whatever the topology offers.
        devices = topology.devices[:1] if self._eager else topology.devices
        if devices not in self._holders:
            mesh = Mesh.of(devices, topology.ranks > 1 and not self._eager)
            sharded = ShardedState(mesh, ReplicatedState(mesh))
            self._holders[devices] = _Holders(mesh, ReplicatedState(mesh), sharded)
        return self._holders[devices]

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        model, offered = self._model, self._offered
        with (
            deferring_if_large(model, self._hardware, offered),
            exact_kernels(model, offered.replicas > 1),
        ):
            yield

    def _survey(self, workload: Workload) -> JaxprSurvey:
        model, offered, (mode, source, prefix) = self._model, self._offered, workload
        example = source.example
        key = offered.devices, offered.ranks, example.layout
        survey: JaxprSurvey | None = reuse.recall(model, mode, key)
        if survey is None:
            with self._tracing():
                placed = self.place(offered, example)
                survey = survey_step(model, mode, example, placed, prefix, bool(self._eager))
            reuse.keep(model, mode, key, survey)
        return survey

    def _split_rules(self, workload: Workload) -> SplitRules:
        model, mode, example = self._model, workload.mode, workload.source.example
        key = "rules", example.layout, example.rows
        rules: SplitRules | None = reuse.recall(model, mode, key)
        if rules is None:
            pure = PureModel(model, new_spare_seed())
            with self._tracing():
                rules = prove_split_rules(pure, example, mode == "train")
            reuse.keep(model, mode, key, rules)
        return rules

    def _programs(self, workload: Workload, plan: Plan, state: State) -> Programs:
        model, mode, rows = self._model, workload.mode, plan.micro_batch_size
        key = plan.devices, plan.ranks, plan.strategy == "sharded", rows
        programs: Programs | None = reuse.recall(model, mode, key)
        if programs is None:
            mesh, loop = self._holders_for(plan).mesh, None
            if rows:
                scored = mode != "predict" and scores_by_row(model)
                micro_batches = MicroBatches(
                    rows, self._split_rules(workload), mode == "train", scored
                )
                loop = MicroBatchLoop(micro_batches, mesh, new_spare_seed())
            slots = state.slots(flat_state(model, mode))
            extremes = compares_with_extreme if mode == "train" else lambda _: False
            rewrites = [with_barriers] if mode == "train" and mesh.platform == "cpu" else []
            # Not on a GPU, which would lose cuDNN's tensor cores.
            if mesh.size > 1 and mesh.platform != "gpu":
                rewrites.append(with_float32_sums)
            step = rewritten(pure_step(model, mode, loop, mesh.size > 1), rewrites)
            programs = Programs(step, mesh, slots, extremes)
            reuse.keep(model, mode, key, programs)
        return programs
