"""Estimating a step's time from a device's peak specifications."""

from __future__ import annotations

from typing import NamedTuple

from tfdist.hardware.catalogue import Device
from tfdist.planning.dataflow import QuadraticInRows
from tfdist.planning.memory import MemoryModel
from tfdist.planning.plan import Range

# Assumed, and listed in docs/planning.md: the share of each peak that a step reaches, at best
# and at worst, and the seconds that it takes to start a kernel and to trace and compile one.
_ARITHMETIC_SHARE = (0.8, 0.25)
_MEMORY_SHARE = (1.0, 0.4)
_LINK_SHARE = (0.8, 0.3)
_LAUNCH_SECONDS = (1e-6, 2e-5)
_COMPILE_SECONDS = Range(0.003, 0.1)
# The forward pass, which is a third of the work, runs again in the backward pass.
_RECOMPUTING = 4 / 3


class Work(NamedTuple):
    """The work of the busiest device in one step."""

    flops: float
    # Bytes read from and written to its memory, and bytes over its link.
    traffic: float
    exchanged: float
    launches: float


def step_work(memory_model: MemoryModel, batch_size: int, micro_batch_size: int | None) -> Work:
    topology, profile = memory_model.topology, memory_model.footprint.profile
    assert profile is not None
    own = memory_model.own_rows(batch_size)
    micro_batches = -(-own // memory_model.rows_at_once(batch_size, micro_batch_size))
    # On TensorFlow, a step whose only exchange is its last needs just one pass.
    recomputes = micro_batches > 1 and not (memory_model.split and memory_model.split.exchanges < 2)
    factor = _RECOMPUTING if recomputes else 1
    if topology.strategy == "pipeline":  # a stage does its part, and waits for the others
        factor *= (micro_batches + topology.replicas - 1) / micro_batches / topology.replicas
    # What is not proven to split runs on the whole batch, on each replica.
    proven = memory_model.split.share if memory_model.split else 1
    rows = proven * own + (1 - proven) * batch_size

    def amount(growth: QuadraticInRows) -> float:
        return factor * (
            growth.fixed * micro_batches + (growth.per_row + growth.per_pair * rows) * rows
        )

    memory = memory_model.memory(batch_size, micro_batch_size)
    update = 2 * (memory.weights + memory.optimizer) + memory.gradients
    return Work(
        flops=amount(profile.flops),
        traffic=amount(profile.traffic) + update,
        exchanged=_exchanged(memory_model, batch_size, micro_batches),
        launches=factor * micro_batches * profile.kernels + len(memory_model.footprint.weights),
    )


def step_seconds(work: Work, device: Device, dtype: str) -> Range:
    """Return a step's time as a range, from all its parts overlapping to none overlapping."""

    def parts(case: int) -> list[float]:
        link = device.link_gb_per_s or device.memory_gb_per_s
        return [
            work.flops / (1e12 * device.tflops(dtype) * _ARITHMETIC_SHARE[case]),
            work.traffic / (1e9 * device.memory_gb_per_s * _MEMORY_SHARE[case]),
            work.exchanged / (1e9 * link * _LINK_SHARE[case]),
            work.launches * _LAUNCH_SECONDS[case],
        ]

    return Range(max(parts(0)), sum(parts(1)))


def start_seconds(memory_model: MemoryModel) -> Range:
    """Estimate the time to trace and compile, before the first step."""
    footprint = memory_model.footprint
    assert footprint.profile is not None
    return _COMPILE_SECONDS.times(footprint.profile.written_kernels + len(footprint.weights))


def _exchanged(memory_model: MemoryModel, batch_size: int, micro_batches: int) -> float:
    footprint, topology = memory_model.footprint, memory_model.topology
    weights = sum(weight.bytes for weight in footprint.weights)
    gradients = sum(weight.bytes for weight in footprint.weights if weight.trains)
    others = (topology.replicas - 1) / topology.replicas
    if topology.strategy == "pipeline":
        return 2 * memory_model.handed_on * batch_size
    if topology.strategy == "sharded":  # the weights are gathered for each pass
        return others * micro_batches * (2 * weights + gradients)
    # A ring all-reduce sends each value twice, except for the device's own part.
    return 2 * others * (memory_model.split.sent_bytes if memory_model.split else gradients)
