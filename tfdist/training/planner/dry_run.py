"""A model's program for a mesh, made from shapes alone. Its devices may be absent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import keras

from tfdist.data.batch import Batch, Block
from tfdist.engines.mesh.mesh import Mesh
from tfdist.engines.mesh.programs import Programs, PureStep
from tfdist.engines.mesh.state import ReplicatedState, ShardedState
from tfdist.engines.mesh.xla_options import gpu_options
from tfdist.model.calls import Mode, build_optimizer, has_own_step
from tfdist.model.forward import PureModel, new_spare_seed
from tfdist.model.lazy import lazy
from tfdist.model.micro_batches import MicroBatches, scores_by_row

# XLA has laid out the buffers before it makes machine code, which nobody will run.
_QUICKLY = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


class DryRun:
    """The program that `fit` would run on these devices, for batches of `rows` like the example's.

    It builds what the model lacks, as `fit` does, but allocates no variables.
    """

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        example: Batch,
        rows: int,
        devices: Sequence[Any],
        *,
        sharded: bool = False,
        micro_batch_size: int | None = None,
    ) -> None:
        self._model, self._mode, self._example, self._rows = model, mode, example, rows
        if keras.backend.backend() == "jax":
            self._mesh, make = Mesh(devices, devices), self._jax_step
        else:
            from tfdist.engines.tf.bridge.internals import with_64_bits

            self._mesh, make = Mesh(devices, devices, with_64_bits), self._tensorflow_step
        with lazy():
            step, self.variables = make(micro_batch_size)
        state = (
            _Unplaced(self._mesh, ReplicatedState(self._mesh))
            if sharded
            else ReplicatedState(self._mesh)
        )
        if sharded:
            state.lay_out(model)
        slots = state.slots(self.variables)
        self._programs = Programs(step, self._mesh, slots, lambda _: False)
        # What each variable is on the mesh: its padded shape, its dtype and its sharding.
        self.state = [
            jax.ShapeDtypeStruct(slot.held_shape, _dtype(variable), sharding=slot.sharding)
            for slot, variable in zip(slots, self.variables, strict=True)
        ]

    def lower(self, resident_rows: int | None = None, platform: str | None = None) -> Any:
        """Lower the program for a streamed batch, or a device table of `resident_rows` rows."""
        bounds = jax.ShapeDtypeStruct((3,), "int32")
        with self._mesh.dtypes(), lazy():
            traced = self._programs.trace(self.state, self._block(resident_rows), bounds)
            return traced.lower(lowering_platforms=platform and (platform,))

    def compile(self, resident_rows: int | None = None) -> Any:
        lowered = self.lower(resident_rows)
        with self._mesh.dtypes():
            return lowered.compile(_QUICKLY | gpu_options(self._mesh))

    def _block(self, resident_rows: int | None) -> Block:
        def shaped(leading: tuple[int, ...], row_axis: int | None) -> Batch:
            return self._example.map(
                lambda a: self._mesh.shape_of((*leading, *a.shape[1:]), a.dtype, row_axis)
            )

        if self._mode == "predict":
            return Block(shaped((self._rows,), 0))
        if resident_rows is None:
            return Block(shaped((1, self._rows), 1), self._mesh.shape_of((1,), "int32"))
        order = self._mesh.shape_of((resident_rows // self._rows, self._rows), "int32")
        return Block(shaped((resident_rows,), None), order)

    def _jax_step(self, micro_batch_size: int | None) -> tuple[PureStep, list[Any]]:
        from tfdist.engines.jax.kernels import exact_kernels
        from tfdist.engines.jax.micro_batch_loop import MicroBatchLoop
        from tfdist.engines.jax.rows import prove_split_rules
        from tfdist.engines.jax.steps import flat_state, pure_step
        from tfdist.engines.jax.survey import survey_step

        model, mode, mesh, loop = self._model, self._mode, self._mesh, None
        example = self._example.map(
            lambda a: jax.ShapeDtypeStruct((self._rows, *a.shape[1:]), a.dtype)
        )
        with exact_kernels(model, mesh.size > 1):
            survey_step(model, mode, example, example, "", eager=False)
            if micro_batch_size:
                pure, trains = PureModel(model, new_spare_seed()), mode == "train"
                scored = mode != "predict" and scores_by_row(model)
                rules = prove_split_rules(pure, example, trains)
                micro_batches = MicroBatches(micro_batch_size, rules, trains, scored)
                loop = MicroBatchLoop(micro_batches, mesh, new_spare_seed())
        return pure_step(model, mode, loop, mesh.size > 1), flat_state(model, mode)

    def _tensorflow_step(self, micro_batch_size: int | None) -> tuple[PureStep, list[Any]]:
        from tfdist.engines.tf.bridge.draws import state_of_draws
        from tfdist.engines.tf.bridge.lowering import LoweredStep, specs_of
        from tfdist.engines.tf.programs import with_rows
        from tfdist.engines.tf.scopes import as_on_one_device
        from tfdist.engines.tf.survey import survey_step

        model, mode, example = self._model, self._mode, self._example
        specs = with_rows(specs_of(example), self._rows)
        with as_on_one_device(model):
            survey = survey_step(model, mode, example, specs, "", None)
        if mode == "train" and not has_own_step(model, mode):
            build_optimizer(model)
        draws = state_of_draws(model) if survey.uses_tf_random else None
        at_once = micro_batch_size and micro_batch_size * self._mesh.size
        lowered = LoweredStep(model, mode, self._mesh, draws, at_once)
        lowered.begin_call(example, specs, open_rows=False)
        return lowered, lowered.variables


class _Unplaced(ShardedState):
    """A `ShardedState` that works out the variables' layout without moving them."""

    def lay_out(self, model: keras.Model) -> None:
        self._note_splittable(model)


def _dtype(variable: Any) -> Any:
    return keras.backend.standardize_dtype(variable.dtype)
