"""Compile-only GPU devices, so that XLA's CUDA compiler can target hardware that is absent."""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any
from unittest import mock

from jax.experimental import topologies

from tfdist.hardware.catalogue import Device

# From each compute capability on: a multiprocessor's threads and KiB of shared memory, and the KiB
# that one block may ask for. They are from the CUDA Programming Guide.
_LIMITS = {
    0.0: (2048, 64, 48),
    7.0: (2048, 96, 96),
    7.5: (1024, 64, 64),
    8.0: (2048, 164, 163),
    8.6: (1536, 100, 99),
    9.0: (2048, 228, 227),
    12.0: (1536, 100, 99),
}


@functools.cache
def compile_only_gpus(device: Device, count: int) -> tuple[Any, ...]:
    """Return `count` compile-only copies of a catalogue GPU. This needs JAX's CUDA plugin."""
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=_target_config(device),
        topology=f"1x1x{count}",
    )
    with without_driver():
        try:
            return tuple(describe().devices)
        except NotImplementedError:  # JAX has started, and left the plugin out for lack of a driver
            for plugin in metadata.entry_points(group="jax_plugins"):
                if "cuda" in plugin.name:
                    plugin.load().initialize()
            return tuple(describe().devices)


def without_driver() -> AbstractContextManager[Any]:
    """Return a context in which JAX loads its CUDA plugin without looking for a GPU."""
    return mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")


def _target_config(device: Device) -> str:
    """Return XLA's `GpuTargetConfigProto` as text. Clock, cache and FPUs affect only fusion."""
    assert device.compute_capability and device.multiprocessors
    major, minor = divmod(round(10 * device.compute_capability), 10)
    threads, shared, asked = _LIMITS[max(k for k in _LIMITS if k <= device.compute_capability)]
    return f"""
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {device.multiprocessors}
            device_memory_size: {device.memory}
            memory_bandwidth: {round(device.memory_gb_per_s * 1e9)}
            threads_per_core_limit: {threads}
            shared_memory_per_core: {shared * 1024}
            shared_memory_per_block_optin: {asked * 1024}
            shared_memory_per_block: 49152
            threads_per_block_limit: 1024 threads_per_warp: 32
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            clock_rate_ghz: 1.5 l2_cache_size: 4194304 fpus_per_core: 64
        }}"""
