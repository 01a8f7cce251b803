"""Holding TensorFlow's variables on a mesh, whose arrays they cannot hold themselves."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf

from tfdist.engines.mesh.mesh import Mesh, Slot
from tfdist.engines.mesh.state import Sharded
from tfdist.engines.tf import placement
from tfdist.model.lazy import Parts, is_lazy, stow


class Copied:
    """Whole copies on each device. The variables keep their memory, and are assigned to."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def settle(self, model: keras.Model) -> None:
        """The variables may lie anywhere."""

    def slots(self, variables: Sequence[Any]) -> list[Slot]:
        return [self._mesh.whole(tuple(variable.shape)) for variable in variables]

    def take(self, variables: Sequence[Any]) -> list[Any]:
        return self._mesh.replicate([np.asarray(variable.numpy()) for variable in variables])

    def give_back(
        self, variables: Sequence[Any], values: Sequence[Any], unchanged: Collection[int]
    ) -> None:
        pairs = [
            pair for pair in zip(variables, values, strict=True) if id(pair[0]) not in unchanged
        ]
        for (variable, _), value in zip(pairs, jax.device_get([v for _, v in pairs]), strict=True):
            variable.assign(value)


class ShardedApart(Sharded):
    """A split variable is lazy: it has no memory in TensorFlow, and knows where its parts lie.

    One that a callback's TensorFlow code has given memory keeps it for the rest of the call, and
    is assigned to, since a `tf.function` may have captured it.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, Copied(mesh))

    def settle(self, model: keras.Model) -> None:
        splittable = self._note_splittable(model)
        placement.vacate([variable for variable in splittable if not self._stays_local(variable)])

    def _stays_local(self, variable: Any) -> bool:
        return bool(self._slot(variable).sharding.is_fully_replicated)

    def _keep(self, variable: keras.Variable, value: Any) -> None:
        parts = Parts(value, self._slot(variable))
        stow(variable, parts) if is_lazy(variable) else variable.assign(parts[...])

    def _keep_on_host(self, variable: keras.Variable, value: np.ndarray | None = None) -> None:
        if value is not None:
            variable.assign(value)

    def _made_in_place(self, variable: keras.Variable, slot: Slot) -> None:
        """TensorFlow's arrays and initializers can reach the mesh only through the host."""

    def _placed(self, variable: keras.Variable) -> Any:
        with tf.device("CPU:0"):  # TensorFlow would never give a GPU's memory back
            return super()._placed(variable)
