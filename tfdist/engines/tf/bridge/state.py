"""Holding TensorFlow's variables on a mesh, whose arrays they cannot hold themselves."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.engines.mesh.mesh import Mesh, Slot
from tfdist.engines.mesh.state import ShardedState
from tfdist.engines.tf import placement
from tfdist.engines.tf.tensors import to_tensor
from tfdist.model.lazy import Parts, make_lazy
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.unallocated import is_lazy


class CopiedState:
    """State as a whole copy on each device. Variables keep their memory, and are assigned to."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # By the id of a variable: itself, the value that it was left with, and the copies of that.
        self._copies: dict[int, tuple[Any, np.ndarray, Any]] = {}
        self._taken: dict[int, np.ndarray] = {}

    def lay_out(self, model: keras.Model) -> None:
        """Do nothing, since the variables may be on any device."""

    def slots(self, variables: Sequence[Any]) -> list[Slot]:
        return [self._mesh.whole(tuple(variable.shape)) for variable in variables]

    def take(self, variables: Sequence[Any]) -> list[Any]:
        """Return the values on the mesh, sending only those that changed since `store`."""
        taken, stale = [], {}
        for index, variable in enumerate(variables):
            value = _read(variable)
            _, left, copies = self._copies.pop(id(variable), (None, None, None))
            # TensorFlow never writes to a buffer that someone else holds.
            if left is None or not (np.may_share_memory(value, left) or _same_bits(value, left)):
                stale[index] = value.copy()
            taken.append(copies)
            self._taken[id(variable)] = value
        for index, copies in zip(stale, self._mesh.replicate([*stale.values()]), strict=True):
            taken[index] = copies
        return taken

    def store(
        self, variables: Sequence[Any], values: Sequence[Any], unchanged: Collection[int]
    ) -> None:
        for variable, copies in zip(variables, values, strict=True):
            left = self._taken.pop(id(variable), None)
            if left is None or id(variable) not in unchanged:
                value = np.asarray(copies.addressable_data(0) if self._mesh.size > 1 else copies)
                left = _write(variable, value)
            self._copies[id(variable)] = variable, left, copies


class LazyShardedState(ShardedState):
    """Sharded state whose variables are lazy: they point to their parts, and hold no memory.

    One that a callback's TensorFlow code has given memory keeps it for the rest of the call, and
    is assigned to, since a `tf.function` may have captured it.
    """

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, CopiedState(mesh))

    def lay_out(self, model: keras.Model) -> None:
        splittable = self._note_splittable(model)
        placement.offload_to_host(
            [variable for variable in splittable if not self._stays_local(variable)]
        )

    def _stays_local(self, variable: Any) -> bool:
        return bool(self._slot(variable).sharding.is_fully_replicated)

    def _keep(self, variable: keras.Variable, value: Any) -> None:
        parts = Parts(value, self._slot(variable))
        make_lazy(variable, parts) if is_lazy(variable) else variable.assign(parts[...])

    def _keep_on_host(self, variable: keras.Variable, value: np.ndarray | None = None) -> None:
        if value is not None:
            variable.assign(value)

    def _made_in_place(self, variable: keras.Variable, slot: Slot) -> None:
        """Return None: TensorFlow's arrays and initializers reach the mesh only via the host."""

    def _placed(self, variable: keras.Variable) -> Any:
        with tf.device("CPU:0"):  # TensorFlow would never give a GPU's memory back
            return super()._placed(variable)


def _handle_of(variable: Any) -> Any:
    """Return the handle of a plain variable, whose raw ops take a tenth of `assign`'s time."""
    inner = tf_variable_of(variable) if isinstance(variable, keras.Variable) else variable
    is_plain = not (is_lazy(variable) or isinstance(inner, tf.distribute.DistributedValues))
    return inner.handle if is_plain else None


def _read(variable: Any) -> np.ndarray:
    if (handle := _handle_of(variable)) is None:
        return np.asarray(variable.numpy())
    return np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype))


def _write(variable: Any, value: np.ndarray) -> np.ndarray:
    """Assign `value`, and return it in memory of its own, which on a CPU the variable shares."""
    tensor = to_tensor(value)
    if (handle := _handle_of(variable)) is None:
        variable.assign(tensor)
    else:
        tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)
    return np.asarray(tensor)


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))
