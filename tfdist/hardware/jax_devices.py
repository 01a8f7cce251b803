"""Configuring, listing and probing JAX's devices."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tfdist.errors import HardwareError, too_late_for_cpu_devices
from tfdist.hardware.description import Hardware, is_cpu
from tfdist.hardware.gpu_shares import own_gpus
from tfdist.hardware.launcher import current_job, local_size
from tfdist.hardware.memory import USABLE_SHARE


def configure(cpu_devices: int | None) -> None:
    if cpu_devices is None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would stop at 75% of a GPU
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))
    elif jax.config.values["jax_num_cpu_devices"] != cpu_devices:
        try:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
        except RuntimeError as error:
            raise too_late_for_cpu_devices("JAX", cpu_devices) from error
        jax.config.update("jax_platforms", "cpu")


def pin_gpu(local_rank: int, gpus: int) -> None:
    """Limit JAX to this rank's share of the GPUs.

    `gpus` is the machine's count, because asking JAX for its own would start it.
    """
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = len(visible.split(","))
    if gpus > 1:
        own = own_gpus(local_rank, local_size(current_job()), gpus)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def start_beside_tensorflow(
    hardware: Hardware, gpus: Sequence[int], join_ranks: Callable[[], None] | None
) -> None:
    """Start JAX on the devices that TensorFlow uses. `gpus` are their numbers in CUDA's order."""
    configure(len(hardware.accelerators) if hardware.reached == "CPU" else None)
    if gpus:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus)))
    if join_ranks:
        join_ranks()
    wanted, found = hardware.accelerators or (hardware.first_device,), tuple(devices_by_name())
    if not set(wanted) <= set(found):
        raise HardwareError(
            f"A mesh needs JAX on TensorFlow's devices, {', '.join(wanted)}, but JAX has "
            f"{', '.join(found)}. `tfdist doctor --backend jax` shows what JAX reaches."
        )


def probe(hardware: Hardware) -> Hardware:
    try:
        names = tuple(devices_by_name())
        _run_xla()
    except RuntimeError as error:
        linked = hardware.backend != "jax" and hardware.xla_linked
        return replace(hardware, xla_linked=linked, failure=" ".join(str(error).split()))
    rehearsal = len(names) > 1 or jax.config.values["jax_num_cpu_devices"] > 0
    if rehearsal or not is_cpu(names[0]):
        return replace(hardware, accelerators=names, device_memory=_least_memory())
    cpu_only = jax.config.values["jax_platforms"] == "cpu"
    return replace(hardware, hidden_by="JAX_PLATFORMS" if cpu_only else hardware.hidden_by)


def devices_by_name() -> dict[str, Any]:
    return {
        f"{device.platform.upper()}:{i}": device for i, device in enumerate(jax.local_devices())
    }


def _least_memory() -> int | None:
    limits = ((device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices())
    return min(filter(None, limits), default=None)


@functools.cache
def _run_xla() -> None:
    one = np.float32(1)
    jax.jit(lambda x: x + x).lower(one).compile()(one).block_until_ready()
