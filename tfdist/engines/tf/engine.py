"""From a model and a strategy to steps that are ready to run."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.data.limits import Limit
from tfdist.data.source import Source
from tfdist.engines.base import Step
from tfdist.engines.tf.mirrored import (
    Replicas,
    choose_replicas,
    is_from_scope,
    outside_any_scope,
    refuse_mixed_scopes,
)
from tfdist.engines.tf.programs import Specs, batch_specs, keras_leaves_rows_open
from tfdist.engines.tf.split_step import SplitStep
from tfdist.engines.tf.steps import CompiledStep, EagerStep
from tfdist.engines.tf.survey import Survey, build_in_scope, survey_step
from tfdist.errors import warn
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.model.batch_norm import batch_norm_layers
from tfdist.model.calls import Mode, build_optimizer, compile_marks, has_own_step, same_objects
from tfdist.model.forward import PureModel, new_spare_seed
from tfdist.model.internals import all_layers
from tfdist.model.splitting import (
    SplitRules,
    evident_obstacle,
    find_split_rules,
    uses_half_precision,
)
from tfdist.planning.plan import Plan
from tfdist.planning.tuning import StepTraits, tune_plan, unsplit_warning


@dataclass
class _Prepared:
    step: CompiledStep
    traits: StepTraits
    traced_from: list[Any]
    # For each layout of data that has been surveyed.
    limits: dict[str, list[Limit]]


# As in Keras, a model's traces last until it is compiled again.
_prepared: weakref.WeakKeyDictionary[keras.Model, dict[Any, _Prepared]]
_prepared = weakref.WeakKeyDictionary()


class TensorFlowEngine:
    def __init__(self, model: keras.Model, hardware: Hardware, strategy: Any) -> None:
        self._model, self._hardware = model, hardware
        self._plan, self._replicas = choose_replicas(model, hardware, strategy)

    def place(self, arrays: Any) -> Any:
        device = self._hardware.first_device

        def place(array: Any) -> Any:
            if not isinstance(array, np.ndarray):
                return array
            tensor = tf.convert_to_tensor(array)
            if is_cpu(device) or tensor.dtype == tf.string:
                return tensor
            with tf.device(device):
                return tf.identity(tensor)

        return tf.nest.map_structure(place, arrays)

    def can_hold(self, example: Batch) -> bool:
        # TensorFlow keeps int32 tensors on the host, and would copy the table for every batch.
        has_int32 = any(array.dtype == "int32" for array in example.arrays())
        return is_cpu(self._hardware.first_device) or not has_int32

    def prepare(self, mode: Mode, source: Source, prefix: str) -> Step:
        model, example = self._model, source.example
        specs = batch_specs(Block(self.place(example)))
        if mode == "train":
            refuse_mixed_scopes(model)
        step: Step
        if model.run_eagerly or tf.config.functions_run_eagerly():
            if is_from_scope(model):
                build_in_scope(model, mode, example, specs)
            eager = "the model runs eagerly"
            traits = StepTraits(split_obstacle=eager, xla_obstacle=eager)
            step = EagerStep(model, mode, self._tune(traits), example, prefix)
        else:
            prepared = self._prepare_compiled(mode, source, specs, prefix)
            step, traits = prepared.step, prepared.traits
        self._warn_of_differences(mode, traits)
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

    def _prepare_compiled(self, mode: Mode, source: Source, specs: Specs, prefix: str) -> _Prepared:
        model, example = self._model, source.example
        # A trial on one row shows nothing, so its verdict must not serve a later call.
        key = (mode, self._plan, self._replicas and (self._replicas.strategy, example.rows == 1))
        layout = repr(example.map(lambda array: f"{array.shape[1:]} {array.dtype}"))
        prepared = _prepared.setdefault(model, {}).get(key)
        if prepared and not same_objects(prepared.traced_from, _traced_from(model, mode)):
            prepared = None
        if prepared is None or layout not in prepared.limits:
            survey = self._survey(mode, example, specs, prefix)
            if prepared is None:
                step, traits = self._compile(mode, example, survey)
                prepared = _Prepared(step, traits, _traced_from(model, mode), {})
                _prepared[model][key] = prepared
            prepared.limits[layout] = survey.checks.limits
        open_rows = mode != "predict" and not source.even and keras_leaves_rows_open(model)
        prepared.step.begin_call(specs, open_rows, prepared.limits[layout])
        return prepared

    def _survey(self, mode: Mode, example: Batch, specs: Specs, prefix: str) -> Survey:
        model = self._model
        if is_from_scope(model):
            build_in_scope(model, mode, example, specs)
        with outside_any_scope():
            survey = survey_step(model, mode, example, specs, prefix, bool(self._replicas))
        if mode == "train" and not has_own_step(model, mode):
            build_optimizer(model)
        return survey

    def _compile(
        self, mode: Mode, example: Batch, survey: Survey
    ) -> tuple[CompiledStep, StepTraits]:
        model, layers, split = self._model, all_layers(self._model), None
        obstacle = evident_obstacle(layers, example) or survey.split_obstacle
        if self._replicas and not obstacle:
            split = self._split_step(self._replicas, mode, example, survey)
            obstacle = split.rules.obstacle
        traits = StepTraits(
            trains=mode == "train",
            jit_compile=bool(model.jit_compile),
            split_obstacle=obstacle,
            xla_obstacle=survey.xla_obstacle or _xla_obstacle(model, layers),
            convolutions=survey.has_convolutions,
            checks_data=survey.checks.others,
            half_precision=uses_half_precision(layers),
            batch_statistics=mode == "train" and bool(batch_norm_layers(layers)),
        )
        plan = self._tune(traits)
        # Inside an XLA loop, a CPU's convolutions are many times slower still.
        xla_loops = not (survey.has_convolutions and is_cpu(plan.devices[0]))
        return CompiledStep(model, mode, plan, None if obstacle else split, xla_loops), traits

    def _split_step(
        self, replicas: Replicas, mode: Mode, example: Batch, survey: Survey
    ) -> SplitStep:
        spare_seed = new_spare_seed()
        pure, rules = PureModel(self._model, spare_seed), SplitRules()
        if not survey.calls_python:  # which would take a trial's rows for real ones
            with outside_any_scope():
                rules = find_split_rules(pure, example, mode == "train", not survey.uses_tf_random)
        return SplitStep(
            mode=mode,
            replicas=replicas,
            home=self._hardware.first_device,
            rules=rules,
            spare_seed=spare_seed,
            gradient_dtypes=survey.gradient_dtypes,
        )

    def _tune(self, traits: StepTraits) -> Plan:
        return tune_plan(self._plan, traits, self._hardware)

    def _warn_of_differences(self, mode: Mode, traits: StepTraits) -> None:
        replicas = self._plan.replicas
        if mode == "train" and has_own_step(self._model, mode):
            warn(
                f"{type(self._model).__name__} has its own train_step, which tfdist runs as it is "
                f"written, on one device{f' and not on {replicas}' if replicas > 1 else ''}. Not "
                "guaranteed: the same result and speed on other hardware, and that it applies "
                "sample or class weights. To use every device, override compute_loss instead."
            )
        elif replicas > 1 and traits.split_obstacle:
            warn(unsplit_warning(mode, replicas, traits.split_obstacle))


def _xla_obstacle(model: keras.Model, layers: list[keras.Layer]) -> str | None:
    for layer in layers:
        if not layer.supports_jit:
            return f'"{layer.name}" has supports_jit=False'
    if any(isinstance(v.value, tf.distribute.DistributedValues) for v in model.variables):
        return "the variables were made in a strategy's scope"
    return None


def _traced_from(model: keras.Model, mode: Mode) -> list[Any]:
    """Objects whose replacement makes the model's traces stale. None refers back to the model."""
    return [
        *compile_marks(model, mode),
        model.jit_compile,
        model.supports_jit,
        *model.trainable_variables,
        None,
        *model.non_trainable_variables,
    ]
