"""Holding a model's variables on a mesh while steps run, replicated or sharded."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from tfdist.engines.mesh.mesh import Mesh, Slot, is_on_our_mesh
from tfdist.engines.workers import current_worker
from tfdist.model import internals
from tfdist.model.lazy import Parts, is_sharded, make_lazy
from tfdist.model.state import state_of
from tfdist.model.unallocated import fill, is_lazy

# A smaller weight is created whole and then split, which is quicker than compiling for it.
_MADE_IN_PARTS_VALUES = 1 << 22

_placed_models: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def is_split(variable: keras.Variable) -> bool:
    return is_on_our_mesh(internals.sharding_of(variable)) or is_sharded(variable)


def move_related_models(model: keras.Model, splitting: bool) -> None:
    """Keep models that share layers with this one from being left on two sets of devices.

    JAX cannot compute with that, so its other variables wait on the host until they are used.
    """
    _placed_models.add(model)
    own = set(map(id, state_of(model, "train").values()))
    for other in list(_placed_models):
        if other is not model and own.intersection(map(id, other.weights)):
            for variable in state_of(other, "train").values():
                on_devices = not is_lazy(variable) or is_sharded(variable)
                if id(variable) not in own and on_devices and is_split(variable) != splitting:
                    _to_host(variable)


class State(Protocol):
    """A way to hold variables on a mesh."""

    def lay_out(self, model: keras.Model) -> None:
        """Lay the model out for a call, whatever an earlier call has left."""

    def slots(self, variables: Sequence[Any]) -> list[Slot]: ...

    def take(self, variables: Sequence[Any]) -> list[Any]:
        """Return the values for the caller to donate. It must then `store` the new ones."""

    def store(
        self, variables: Sequence[Any], values: Sequence[Any], unchanged: Collection[int]
    ) -> None:
        """Store the new values in the variables. Across ranks, all must call this.

        `unchanged` has the ids of variables that the step did not change.
        """


class ReplicatedState:
    """Variables' values on every device of a mesh, for as long as one call lasts.

    A variable itself holds only the first device's copy, so the model stays an ordinary one.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        # Keyed by the id of the variable's last value, which is kept alive to reserve that id.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def lay_out(self, model: keras.Model) -> None:
        """Move variables that an earlier call split to the host, as a step may not need them."""
        for variable in filter(is_split, state_of(model, "train").values()):
            _to_host(variable)

    def slots(self, variables: Sequence[keras.Variable]) -> list[Slot]:
        return [self._mesh.whole(variable.shape) for variable in variables]

    def take(self, variables: Sequence[keras.Variable]) -> list[Any]:
        taken, seen, worker = [], set(), current_worker()
        shared = worker.shared_variables if worker else ()
        for variable in variables:
            if is_split(variable):
                _to_host(variable)
            value = variable.value
            _, copies = self._copies.pop(id(value), (None, None))
            # One buffer cannot be donated twice, as it would be after EMA, or by two runs.
            if id(value) in seen or id(variable) in shared:
                (copies,) = self._mesh.replicate([value.copy()])
            elif copies is None:
                (copies,) = self._mesh.replicate([value])
            seen.add(id(value))
            taken.append(copies)
        # Copies of a value that a callback has since replaced are of no more use.
        self._copies.clear()
        return taken

    def store(
        self, variables: Sequence[Any], values: Sequence[Any], unchanged: Collection[int]
    ) -> None:
        worker = current_worker()
        for variable, copies in zip(variables, values, strict=True):
            if worker and id(variable) in worker.shared_variables:
                continue  # it is frozen, and must stay on its own device
            variable.assign(copies.addressable_data(0) if self._mesh.size > 1 else copies)
            self._copies[id(variable.value)] = variable.value, copies


class ShardedState:
    """Weights and optimizer slots, each sharded in even parts over the devices.

    In one process the variable itself holds the split array. Across ranks no process could read
    that, so between chunks of steps the variable waits on the host.
    """

    def __init__(self, mesh: Mesh, unsplit: State) -> None:
        self._mesh, self._unsplit = mesh, unsplit
        self._splittable: set[int] = set()
        self._recurrent: set[int] = set()

    def lay_out(self, model: keras.Model) -> None:
        """Shard all state at once, as JAX cannot mix arrays on different sets of devices."""
        self._note_splittable(model)
        state = [] if self._mesh.across_ranks else state_of(model, "train").values()
        for variable in (variable for variable in state if not is_lazy(variable)):
            self._keep(variable, self._placed(variable))

    def slots(self, variables: Sequence[keras.Variable]) -> list[Slot]:
        return list(map(self._slot, variables))

    def take(self, variables: Sequence[keras.Variable]) -> list[Any]:
        unsplit = iter(self._unsplit.take([v for v in variables if self._stays_local(v)]))
        taken, seen = [], set()
        for variable in variables:
            if self._stays_local(variable):
                taken.append(next(unsplit))
                continue
            if self._mesh.across_ranks and not is_lazy(variable):
                self._keep_on_host(variable)
            value = self._placed(variable)
            if (buffer := value.addressable_data(0).unsafe_buffer_pointer()) in seen:
                with self._mesh.dtypes():
                    value = value.copy()  # as after EMA: one buffer cannot be donated twice
            seen.add(buffer)
            if not self._mesh.across_ranks:
                self._keep(variable, value)
            taken.append(value)
        return taken

    def store(
        self, variables: Sequence[Any], values: Sequence[Any], unchanged: Collection[int]
    ) -> None:
        for variable, value in zip(variables, values, strict=True):
            if self._stays_local(variable):
                self._unsplit.store([variable], [value], unchanged)
            elif not self._mesh.across_ranks:
                self._keep(variable, value)
            elif id(variable) not in unchanged:
                with self._mesh.dtypes():
                    whole = process_allgather(value, tiled=True)
                self._keep_on_host(variable, self._slot(variable).trim(whole))

    def _note_splittable(self, model: keras.Model) -> list[keras.Variable]:
        optimizers = internals.all_optimizers(model)
        splittable = [*model.weights, *(v for each in optimizers for v in each.variables)]
        self._splittable = {id(variable) for variable in splittable}
        loops = (each for each in internals.all_layers(model) if isinstance(each, keras.layers.RNN))
        self._recurrent = {id(weight) for layer in loops for weight in layer.weights}
        return splittable

    def _slot(self, variable: keras.Variable) -> Slot:
        make = self._mesh.in_parts if id(variable) in self._splittable else self._mesh.whole
        slot = make(tuple(variable.shape))
        # Otherwise XLA exchanges the weights, or every row's state, at each position of a sequence.
        is_recurrent = id(variable) in self._recurrent
        return slot._replace(used_as=self._mesh.everywhere) if is_recurrent else slot

    def _stays_local(self, variable: keras.Variable) -> bool:
        return self._mesh.across_ranks and self._slot(variable).sharding.is_fully_replicated

    def _keep(self, variable: keras.Variable, value: Any) -> None:
        slot = self._slot(variable)
        padded = slot.held_shape != slot.shape
        # With a layout, what a callback assigns is split at once, and so is a new optimizer.
        internals.set_layout(variable, None if padded else slot.sharding)
        make_lazy(variable, Parts(value, slot)) if padded else fill(variable, value)

    def _keep_on_host(self, variable: keras.Variable, value: np.ndarray | None = None) -> None:
        _to_host(variable) if value is None else make_lazy(variable, value)

    def _made_in_place(self, variable: keras.Variable, slot: Slot) -> Any:
        """Return the split array if the devices can make it without the host, or else None."""
        if not is_lazy(variable):
            unpadded = slot.held_shape == slot.shape
            return jax.device_put(variable.value, slot.sharding) if unpadded else None
        large = math.prod(slot.shape) >= _MADE_IN_PARTS_VALUES
        if not (variable.stored is None and variable.repeatable and large):
            return None

        def create() -> Any:
            return slot.pad(variable.initializer(slot.shape, dtype=variable.dtype))

        return jax.jit(create, out_shardings=slot.sharding)()

    def _placed(self, variable: keras.Variable) -> Any:
        slot = self._slot(variable)
        if is_sharded(variable) and variable.stored.slot == slot:
            return variable.stored.array
        if (made := self._made_in_place(variable, slot)) is not None:
            return made
        dtype, stored = variable.dtype, getattr(variable, "stored", None)
        source = variable.numpy() if stored is None or is_sharded(variable) else stored

        def part(index: Any) -> np.ndarray:
            real = np.asarray(source[index]).astype(jnp.dtype(dtype))
            lacking = np.subtract(slot.sharding.shard_shape(slot.held_shape), real.shape)
            return np.pad(real, [(0, each) for each in lacking]) if lacking.any() else real

        with self._mesh.dtypes():
            return jax.make_array_from_callback(slot.held_shape, slot.sharding, part)


def _to_host(variable: keras.Variable) -> None:
    make_lazy(variable, variable.numpy())
    if is_split(variable):
        internals.set_layout(variable, None)
