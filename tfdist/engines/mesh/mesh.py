"""A JAX mesh over a plan's devices, and the shardings of batches and variables on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from tfdist.cluster.jax_workers import process_indices
from tfdist.data.batch import LocalShard
from tfdist.errors import JobError
from tfdist.hardware import jax_devices
from tfdist.planning.layouts import shard_axis, shard_shape

_AXES = ("rows",)
Dtypes = Callable[[], AbstractContextManager[Any]]


def is_on_our_mesh(sharding: Any) -> bool:
    """Return whether tfdist made this sharding, and not the user or Keras's DataParallel."""
    return isinstance(sharding, NamedSharding) and sharding.mesh.axis_names == _AXES


class Slot(NamedTuple):
    """A variable's sharding and padded shape. JAX splits only evenly, so it may need padding."""

    shape: tuple[int, ...]
    held_shape: tuple[int, ...]
    sharding: Any
    # The sharding that a step must bring the value into first, if XLA is not to choose.
    used_as: Any = None

    def pad(self, value: Any) -> Any:
        lacking = [(0, held - size) for size, held in zip(self.shape, self.held_shape, strict=True)]
        return value if self.shape == self.held_shape else jnp.pad(value, lacking)

    def trim(self, held: Any) -> Any:
        return held if self.shape == self.held_shape else held[tuple(map(slice, self.shape))]

    def for_step(self, held: Any) -> Any:
        value = self.trim(held)
        return jax.lax.with_sharding_constraint(value, self.used_as) if self.used_as else value


class Mesh:
    """A one-axis mesh of devices, which may span several processes.

    `devices` are in the order of their ranks, and `own` are those of this process.

    Arrays are made, and programs traced and run, under `dtypes`, which may allow 64 bits.
    """

    def __init__(
        self, devices: Sequence[Any], own: Sequence[Any], dtypes: Dtypes = nullcontext
    ) -> None:
        self._own, self.across_ranks = own, len(own) < len(devices)
        self.dtypes, self.platform = dtypes, devices[0].platform
        self.devices, self.size = tuple(devices), len(devices)
        self._mesh = jax.sharding.Mesh(np.array(devices), _AXES)
        self._by_rank = jax.sharding.Mesh(np.reshape(devices, (-1, len(own))), ("ranks", "own"))
        self.everywhere = self._by_rows(None) if self.size > 1 else SingleDeviceSharding(devices[0])

    @classmethod
    def of(cls, names: Sequence[str], across_ranks: bool, dtypes: Dtypes = nullcontext) -> Mesh:
        """Return a mesh of the named local devices, and with `across_ranks` as many per rank."""
        own = [jax_devices.devices_by_name()[name] for name in names]
        if not across_ranks:
            return cls(own, own, dtypes)
        by_rank = list(map(jax.local_devices, process_indices()))
        if len(counts := set(map(len, by_rank))) > 1:
            raise JobError(
                f"The ranks have {' or '.join(map(str, sorted(counts)))} devices each, and a "
                "mesh needs as many on each. Start one rank for each device."
            )
        return cls([device for each in by_rank for device in each[: len(names)]], own, dtypes)

    def place(self, arrays: Any, row_axis: int | None = None) -> Any:
        """Put arrays on the mesh, split by rows if those divide evenly, or else replicated."""

        def place(array: Any) -> Any:
            if isinstance(array, LocalShard):
                return jax.tree.map(partial(self._join, row_axis or 0), array.own)
            if hasattr(array, "toarray"):  # a batch of a SciPy matrix
                array = array.toarray()
            sharding = self._sharding_of(array.shape, row_axis)
            if self.across_ranks:  # where device_put would compare the processes' arrays
                return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            return jax.device_put(array, sharding)

        with self.dtypes():
            return jax.tree.map(place, arrays, is_leaf=lambda node: isinstance(node, LocalShard))

    def shape_of(self, shape: tuple[int, ...], dtype: Any, row_axis: int | None = None) -> Any:
        """Describe the array that `place` would make."""
        with self.dtypes():
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding_of(shape, row_axis))

    def replicate(self, values: list[Any]) -> list[Any]:
        with self.dtypes():
            if not self.across_ranks:
                return list(jax.device_put(values, self.everywhere))
            copies = zip(*(jax.device_put(values, device) for device in self._own), strict=True)
            join = jax.make_array_from_single_device_arrays
            return [join(own[0].shape, self.everywhere, list(own)) for own in copies]

    def whole(self, shape: tuple[int, ...]) -> Slot:
        return Slot(shape, shape, self.everywhere)

    def in_parts(self, shape: tuple[int, ...]) -> Slot:
        axis, held = shard_axis(shape, self.size), list(shard_shape(shape, self.size))
        if axis is None:
            return self.whole(shape)
        held[axis] *= self.size
        return Slot(shape, tuple(held), self._by_rows(axis))

    def split(self, batch: Any, row_axis: int = 0) -> Any:
        """Shard a traced batch by rows. XLA pads an uneven one, and keeps padding out of sums."""

        def split(array: Any) -> Any:
            rows = self._by_rows(row_axis)
            return jax.lax.with_sharding_constraint(array, rows) if array.ndim else array

        return jax.tree.map(split, batch) if self.size > 1 else batch

    def summing(self, size: int) -> Callable[[], Any]:
        """Return a function that all-reduces `size` values, as a step does with gradients."""
        parts = self.place(np.zeros((self.size, size), "float32"), 0)
        total = jax.jit(lambda parts: parts.sum(0), out_shardings=self.everywhere)
        return lambda: total(parts).block_until_ready()

    def _sharding_of(self, shape: tuple[int, ...], row_axis: int | None) -> Any:
        if row_axis is None or len(shape) <= row_axis or self.size == 1:
            return self.everywhere
        return self.everywhere if shape[row_axis] % self.size else self._by_rows(row_axis)

    def _join(self, row_axis: int, own: Any) -> Any:
        """Make one array of every rank's rows. If a rank's do not divide, its devices hold all."""
        sharding = self._by_rows(row_axis)
        if own.shape[row_axis] % len(self._own):
            sharding = NamedSharding(self._by_rank, PartitionSpec(*[None] * row_axis, "ranks"))
        return jax.make_array_from_process_local_data(sharding, own)

    def _by_rows(self, axis: int | None) -> NamedSharding:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *_AXES)
        return NamedSharding(self._mesh, spec)
