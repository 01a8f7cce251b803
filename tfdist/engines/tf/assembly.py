"""Putting together the compiled step that a sized plan asks for, as far as the model allows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf import placement
from tfdist.engines.tf.mirrored import MirroredReplicas, OneReplica
from tfdist.engines.tf.piece_loop import PieceLoop
from tfdist.engines.tf.rank_shards import RankShards
from tfdist.engines.tf.rank_step import RankStep
from tfdist.engines.tf.scopes import unscoped
from tfdist.engines.tf.split_step import SplitStep
from tfdist.engines.tf.steps import CompiledStep, untraceable
from tfdist.engines.tf.survey import Survey
from tfdist.engines.tf.tpu_step import TpuStep
from tfdist.errors import warn
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.hardware.launcher import current_job
from tfdist.model.calls import Mode
from tfdist.model.forward import PureModel, new_spare_seed
from tfdist.model.internals import all_layers
from tfdist.model.lazy import is_lazy
from tfdist.model.lazy_tf import held
from tfdist.model.pieces import Pieces, scores_by_row
from tfdist.model.splitting import (
    SplitRules,
    evident_obstacle,
    find_split_rules,
)
from tfdist.model.state import state_of
from tfdist.planning.plan import Plan
from tfdist.planning.plan_checks import cannot_cut
from tfdist.planning.step_checks import Demands

_ALL_ROWS = 2**30


@dataclass(kw_only=True)
class Assembly:
    model: keras.Model
    mode: Mode
    plan: Plan
    # Whether the user has named the pipeline, so that nothing else may run in its place.
    must_cut: bool
    strategy: tf.distribute.Strategy | None
    compression: str | None
    hardware: Hardware
    survey: Survey
    demands: Demands
    example: Batch
    place: Callable[[Batch], Batch]
    _shards: RankShards | None = field(default=None, init=False)

    @property
    def splits(self) -> bool:
        plan = self.plan
        return plan.ranks > 1 or self.strategy is not None or bool(plan.micro_batch_size)

    def settle(self) -> list[tf.Variable]:
        """Gives the step's variables memory, and returns what then holds them."""
        model, plan, trains = self.model, self.plan, self.mode == "train"
        if self.must_cut and (obstacle := self._evident_obstacle()):
            raise cannot_cut(obstacle)
        state = list(state_of(model, self.mode).values())
        if plan.link and trains and model.trainable_weights and not self._evident_obstacle():
            self._shards = RankShards(model, current_job().rank, plan.ranks)
            self._shards.settle()
            elsewhere = set(map(id, self._shards.elsewhere))
            placement.gather([variable for variable in state if id(variable) not in elsewhere])
        else:
            placement.settle(model, self.mode, plan, self.example)
        return [held(variable) for variable in state if not is_lazy(variable)]

    def assemble(self) -> CompiledStep | TpuStep:
        split, obstacle = None, self._evident_obstacle()
        piece_obstacle = obstacle or self._recomputation_obstacle()
        if self.splits and not obstacle:
            split = self._split_step(in_pieces=not piece_obstacle)
            piece_obstacle = piece_obstacle or split.rules.obstacle
            # A pipeline can hand on a batch whose rows belong together, as one piece.
            obstacle = None if self._is_pipeline else split.rules.obstacle
            obstacle = obstacle or self._trace_obstacle(split)
        if obstacle and self.must_cut:
            raise cannot_cut(obstacle)
        if self._is_pipeline or self.plan.replicas == 1:
            obstacle = obstacle or (piece_obstacle if split and not split.pieces else None)
        if obstacle and self._shards:
            placement.gather(self._shards.elsewhere)
        if obstacle and (self.plan.replicas > 1 or self.plan.micro_batch_size):
            warn(f"The {self.mode} step runs on one device, because {obstacle}.")
        step = self._step(self.plan, None if obstacle else split)
        step.extra_variables = {f"untracked {i}": v for i, v in enumerate(self.survey.untracked)}
        if split and not obstacle:
            step.extra_variables["spare seed"] = split.spare_seed
        return step

    @property
    def _is_pipeline(self) -> bool:
        return self.plan.strategy == "pipeline"

    @property
    def _on_tpu(self) -> bool:
        return self.plan.strategy == "tpu"

    def _evident_obstacle(self) -> str | None:
        return (
            evident_obstacle(all_layers(self.model), self.example)
            or self.survey.split_obstacle
            or (self._recomputation_obstacle() if self._is_pipeline else None)
        )

    def _recomputation_obstacle(self) -> str | None:
        if self.mode == "train" and self.survey.uses_tf_random:
            return "it draws from tf.random, not keras.random, so no pass can be computed again"
        return None

    def _split_step(self, in_pieces: bool) -> SplitStep:
        model, plan, training = self.model, self.plan, self.mode == "train"
        spare_seed = new_spare_seed()
        pure, rules = PureModel(model, spare_seed), SplitRules()
        # The trial runs on the host, and Python code would take its rows for real ones.
        host_can_run = self.hardware.xla_linked or not self.demands.forced_xla
        if host_can_run and not self.survey.calls_python:
            with unscoped(model, self._on_tpu):
                repeatable, room = not self.survey.uses_tf_random, plan.micro_batch_size
                rules = find_split_rules(pure, self.example, training, repeatable, room)
        rows = None if rules.obstacle else plan.micro_batch_size
        pieces = self._piece_loop(pure, rules, rows) if in_pieces else None
        return SplitStep(
            mode=self.mode,
            home=None if self._on_tpu else self.hardware.first_device,
            rules=rules,
            spare_seed=spare_seed,
            gradient_dtypes=self.survey.gradient_dtypes,
            pieces=pieces,
            pooled=plan.pools_by_weight,
        )

    def _piece_loop(self, pure: PureModel, rules: SplitRules, rows: int | None) -> PieceLoop | None:
        if not (rows or self._is_pipeline):
            return None
        in_one_graph = self.plan.ranks == 1 and not self._on_tpu
        scored = self.mode != "predict" and in_one_graph and scores_by_row(self.model)
        pieces = Pieces(rows or _ALL_ROWS, rules, self.mode == "train", scored)
        if not self._is_pipeline:
            return PieceLoop(pieces=pieces, static=self._on_tpu)
        homes = {pure.positions[id(w)]: placement.device_of(w) for w in self.model.weights}
        return PieceLoop(pieces=pieces, devices=self.plan.devices, homes=homes)

    def _trace_obstacle(self, split: SplitStep) -> str | None:
        """Later, a rank would not have the rows to run them whole, and a pipeline must refuse."""
        survey = self.survey
        on_ranks = self.plan.ranks > 1 and (survey.has_text or split.pieces)
        if not (on_ranks or (survey.has_control_flow and (self.plan.ranks > 1 or self.must_cut))):
            return None
        trial = self._step(self.plan, split)
        assert isinstance(trial, CompiledStep)
        error = trial.trace_failure(self.place(self.example))
        return None if error is None else untraceable(error)

    def _step(self, plan: Plan, split: SplitStep | None) -> CompiledStep | TpuStep:
        model, mode = self.model, self.mode
        if self._on_tpu:
            return TpuStep(model, mode, plan, split, self.strategy)
        if plan.ranks > 1 and split:
            return RankStep(model, mode, plan, split, self.compression, self._shards)
        # Inside an XLA loop, a CPU's convolutions are many times slower still.
        xla_loops = not (self.survey.has_convolutions and is_cpu(plan.devices[0]))
        by_rows = self.strategy is not None and not self._is_pipeline
        replicas = MirroredReplicas(self.strategy) if by_rows else OneReplica()
        return CompiledStep(model, mode, plan, (split, replicas) if split else None, xla_loops)
