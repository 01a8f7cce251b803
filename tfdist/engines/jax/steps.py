"""The step of a model on Keras's JAX backend, which takes the state and returns the next."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tfdist.data.batch import Batch, Block
from tfdist.data.limits import Limit
from tfdist.engines.jax.kernels import exact_kernels
from tfdist.engines.jax.micro_batch_loop import MicroBatchLoop
from tfdist.engines.mesh.programs import Programs, PureStep
from tfdist.engines.mesh.state import State
from tfdist.engines.mesh.steps import MeshStep
from tfdist.errors import InputError
from tfdist.model.calls import Mode, resets_as_keras_does, same_objects
from tfdist.planning.plan import Plan


def state_variables(model: keras.Model, mode: Mode) -> list[list[keras.Variable]]:
    """Return the model's variables in the groups that Keras's step for this mode takes."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if mode == "train":
        groups.append(model.optimizer.variables if model.optimizer else [])
    return groups if mode == "predict" else [*groups, model.metrics_variables]


def flat_state(model: keras.Model, mode: Mode) -> list[keras.Variable]:
    return [variable for group in state_variables(model, mode) for variable in group]


def stateless_step(
    model: keras.Model, mode: Mode, values: list[Any], batch: Batch
) -> tuple[list[Any], Any]:
    """Run the model's step, and return the new flat state and the logs or predictions."""
    given = iter(values)
    state = tuple([next(given) for _ in group] for group in state_variables(model, mode))
    data = keras.utils.pack_x_y_sample_weight(*batch)
    result, after = getattr(model, f"{mode}_step")(state, data)
    updated = jax.tree.leaves((state[0], after) if mode == "predict" else after)
    return [jnp.asarray(new, old.dtype) for new, old in zip(updated, values, strict=True)], result


def pure_step(
    model: keras.Model, mode: Mode, micro_batches: MicroBatchLoop | None, is_split: bool
) -> PureStep:
    """Return the step for `Programs` to compile. It does not keep the model alive."""
    model_ref: Callable[[], keras.Model] = weakref.ref(model)

    def step(values: list[Any], batch: Batch) -> tuple[list[Any], Any]:
        model = model_ref()
        with (
            exact_kernels(model, is_split),
            micro_batches.tracing(model, batch) if micro_batches else nullcontext(),
        ):
            return stateless_step(model, mode, values, batch)

    return step


class JaxStep(MeshStep):
    """A JAX model's step: compiled for a mesh, or eager if `programs` is None."""

    def __init__(
        self,
        model: keras.Model,
        mode: Mode,
        plan: Plan,
        state: State,
        programs: Programs | None,
        loops: bool,
        limits: Sequence[Limit],
        device_memory: int | None,
    ) -> None:
        variables = flat_state(model, mode)
        # Across ranks it is costly to fetch a weight that only training changes.
        constant = [] if mode == "train" else model.trainable_variables
        super().__init__(plan, variables, constant, state, programs, device_memory)
        self._model, self._mode, self.loops, self.limits = model, mode, loops, limits
        self._trainable = model.trainable_variables
        self._resets: tuple[list[keras.Variable], list[np.ndarray]] | None = None

    def reset_metrics(self) -> None:
        if self._resets is not None:
            variables, values = self._resets
            for variable, value in zip(
                variables, jax.device_put(values, may_alias=False), strict=True
            ):
                variable.assign(value)
            return
        self._model.reset_metrics()
        # Keras's own resets always assign the same values, at the cost of many small steps.
        if self._programs is not None and resets_as_keras_does(self._model):
            variables = self._model.metrics_variables
            self._resets = variables, [np.array(variable.value) for variable in variables]

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        if self._values is None:
            self._require_same_trainable()
        if self._programs is not None:
            return super().run(block, start, stop, halt_on_nan)
        step = pure_step(self._model, self._mode, None, is_split=False)
        self._values, result = step(self._taken(), block.table)
        return stop, jax.device_get(result)

    def _require_same_trainable(self) -> None:
        """Raise InputError if `trainable` has changed. Keras's steps take variables by position."""
        if not same_objects(self._trainable, self._model.trainable_variables):
            raise InputError(
                "A layer's `trainable` was changed during training, which JAX cannot follow. "
                "Call `model.compile` after the change, or make it between two calls of `fit`."
            )
