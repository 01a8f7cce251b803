"""Remedies for a model that does not fit. Each is suggested only if its own plan fits."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from tfdist.errors import Finding
from tfdist.hardware.catalogue import Machine
from tfdist.hardware.description import Hardware, kind_of
from tfdist.hardware.memory import OVERRIDE, show_bytes
from tfdist.planning.dataflow import QuadraticInRows
from tfdist.planning.layouts import Array
from tfdist.planning.memory import Footprint
from tfdist.planning.plan import Topology
from tfdist.planning.sizing import Sizing, fit_to_memory
from tfdist.planning.strategy import choose_strategy

_COUNTS = [2**power for power in range(1, 11)]
_LIGHTER = "an optimizer with little state, such as Adafactor, or SGD without momentum"
_LOWER = 'weights in half precision, by `keras.config.set_dtype_policy("bfloat16")`'
_IN_MICRO_BATCHES = (
    "a micro_batch_size, if BatchNormalization may take its statistics from each micro-batch, "
    "which gives another model"
)
_FEWER = "Use shorter rows or a smaller model, or recompute its blocks with `keras.remat`."
# A remedy's wording, and the footprint and batch size that result from it.
_Change = tuple[str, Footprint, int]


def too_large(
    footprint: Footprint,
    topology: Topology,
    hardware: Hardware,
    batch_size: int,
    splits: Collection[str],
    machines: Iterable[Machine],
) -> Finding:
    """Return the error finding, with remedies, for a model that `fit_to_memory` could not fit."""
    nearest = fit_to_memory(footprint, topology, hardware, batch_size, splits)
    cause = (
        f"The model does not fit: at best, {_way(nearest)}, a device needs "
        f"{show_bytes(nearest.memory.total)} ({nearest.memory}) and may use "
        f"{show_bytes(hardware.device_memory or 0)}."
    )
    fix = what_would_fit(footprint, topology, hardware, batch_size, splits, machines)
    fix += f" To state a device's memory yourself, set {OVERRIDE}."
    return Finding("model-too-large", "error", cause, fix)


def what_would_fit(
    footprint: Footprint,
    topology: Topology,
    hardware: Hardware,
    batch_size: int,
    splits: Collection[str],
    machines: Iterable[Machine],
) -> str:

    def fitting(tried: Iterable[_Change]) -> list[str]:
        return [
            name
            for name, changed, rows in tried
            if _may_fit(changed, hardware)
            and fit_to_memory(changed, topology, hardware, rows, splits).fits
        ]

    changes = fitting(_changes(footprint, batch_size)) or fitting(_both(footprint, batch_size))
    remedies = [*_other_strategy(footprint, topology, hardware, batch_size, splits), *changes]
    remedies += _more_devices(footprint, topology, hardware, batch_size)
    backend = topology.backend
    if named := [m.name for m in machines if _fits(footprint, m.hardware(backend), batch_size)]:
        remedies.append(f"the machine {' or '.join(named[:3])}")
    if remedies:
        return f"Each of these would fit: {'; '.join(remedies)}."
    memory_model = fit_to_memory(footprint, topology, hardware, batch_size, splits).memory_model
    row = memory_model.memory(1).activations
    if row > (hardware.device_memory or 0):
        return f"Activations take {show_bytes(row)} with one row. {_FEWER}"
    return "Use a smaller model, or devices with more memory."


def micro_batch_too_large(asked: int, memory: int, sizing: Sizing, room: int) -> Finding:
    cause = (
        f"With micro_batch_size={asked}, a device needs an estimated {show_bytes(memory)} and may "
        f"use {show_bytes(room)}."
    )
    fix = f'Pass "auto", which picks {sizing.micro_batch_size or "the whole batch"}.'
    return Finding("micro-batch-too-large", "warning", cause, fix)


def _way(sizing: Sizing) -> str:
    by_row = " and one row at a time" if sizing.micro_batch_size else ""
    return f'with strategy "{sizing.topology.strategy}"{by_row}'


def _changes(footprint: Footprint, batch_size: int) -> Iterator[_Change]:
    if footprint.whole_batches:
        yield _IN_MICRO_BATCHES, replace(footprint, whole_batches=False), batch_size
    if batch_size > 1:
        yield "a smaller batch_size", footprint, 1
    yield _LIGHTER, replace(footprint, optimizer=()), batch_size
    if footprint.variable_dtype == "float32":
        yield _LOWER, _in_half_precision(footprint), batch_size


def _both(footprint: Footprint, batch_size: int) -> Iterator[_Change]:
    if footprint.variable_dtype == "float32":
        changed = _in_half_precision(replace(footprint, optimizer=()))
        yield f"{_LOWER}, together with {_LIGHTER}", changed, batch_size


def _in_half_precision(footprint: Footprint) -> Footprint:
    def halved(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(array._replace(bytes=array.bytes // 2) for array in arrays)

    profile = footprint.profile
    if profile and footprint.compute_dtype == "float32":
        profile = replace(
            profile,
            activations=QuadraticInRows(*(part / 2 for part in profile.activations)),
            cpu_scratch=profile.cpu_scratch / 2,
            unfused_scratch=profile.unfused_scratch / 2,
            gpu_surplus=profile.gpu_surplus / 2,
        )
    weights, optimizer = halved(footprint.weights), halved(footprint.optimizer)
    return replace(footprint, weights=weights, optimizer=optimizer, profile=profile)


def _other_strategy(
    footprint: Footprint,
    topology: Topology,
    hardware: Hardware,
    batch_size: int,
    splits: Collection[str],
) -> Iterator[str]:
    if not splits and len(hardware.accelerators) > 1 and hardware.processes == 1:
        other = fit_to_memory(footprint, choose_strategy(hardware, "auto"), hardware, batch_size)
        if other.fits:
            yield f'strategy="{other.topology.strategy}"'


def _more_devices(
    footprint: Footprint, topology: Topology, hardware: Hardware, batch_size: int
) -> Iterator[str]:
    """Yield a remedy with the fewest devices that would fit, counting in powers of two.

    They would form a mesh, so on TensorFlow the present number may be enough once JAX is there.
    """
    kind, lacks_jax = kind_of(topology.devices[0]), hardware.mesh_obstacle is not None
    for count in _COUNTS:
        names = tuple(f"{kind}:{index}" for index in range(count))
        more = Hardware(topology.backend, names, device_memory=hardware.device_memory)
        if count + lacks_jax > topology.replicas and _fits(footprint, more, batch_size):
            needs = ', with strategy="sharded", which needs JAX' if lacks_jax else ""
            yield f"{count} devices with this much memory each{needs}"
            return


def _fits(footprint: Footprint, hardware: Hardware, batch_size: int) -> bool:
    topology = choose_strategy(hardware, "auto")
    return (
        _may_fit(footprint, hardware)
        and fit_to_memory(footprint, topology, hardware, batch_size).fits
    )


def _may_fit(footprint: Footprint, hardware: Hardware) -> bool:
    """Return False if the variables exceed all devices' memory: a test that needs no layout."""
    state = sum(a.bytes * (1 + a.trains) for a in (*footprint.weights, *footprint.optimizer))
    devices = max(hardware.processes, len(hardware.accelerators))
    return state <= (hardware.device_memory or 0) * devices
