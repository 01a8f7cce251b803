"""Configuring, listing and probing TensorFlow's devices."""

from __future__ import annotations

import functools
import importlib.util
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfdist.errors import too_late_for_cpu_devices
from tfdist.hardware.description import Gpu, Hardware, MeshObstacle
from tfdist.hardware.gpu_shares import own_gpus
from tfdist.hardware.launcher import current_job, local_size
from tfdist.hardware.memory import USABLE_SHARE
from tfdist.hardware.tpu import core_memory


def configure(cpu_devices: int | None) -> None:
    if cpu_devices is None:
        _turn_on_memory_growth()
    else:
        _split_cpu(cpu_devices)
    if importlib.util.find_spec("jax"):
        # If JAX has started or does not load, only the mesh is lost, and it reports that when used.
        with suppress(ImportError, RuntimeError):
            importlib.import_module("tfdist.hardware.jax_devices").configure(cpu_devices)


def pin_gpu(local_rank: int, gpus: int) -> None:
    """Limit TensorFlow to this rank's share of the GPUs.

    Raises RuntimeError if TensorFlow has already started with several.
    """
    visible = tf.config.get_visible_devices("GPU")
    if len(visible) > 1:
        own = own_gpus(local_rank, local_size(current_job()), len(visible))
        tf.config.set_visible_devices([visible[index] for index in own], "GPU")


def probe(hardware: Hardware) -> Hardware:
    kinds = ["CPU"] if _configured_cpu_devices() else ["TPU", "GPU"]
    devices: list[Any] = next(filter(None, map(tf.config.list_logical_devices, kinds)), [])
    hardware = replace(hardware, accelerators=tuple(short_name(device.name) for device in devices))
    if not devices and tf.config.list_physical_devices("GPU"):
        hardware = replace(hardware, hidden_by="tf.config.set_visible_devices")
    if hardware.reached == "GPU":
        hardware = replace(hardware, device_memory=_least_gpu_memory(hardware.gpus))
    elif hardware.reached == "TPU" and hardware.tpu:
        hardware = replace(hardware, device_memory=core_memory(hardware.tpu))
    hardware = replace(hardware, xla_linked=_xla_is_linked(hardware.first_device))
    hardware = replace(hardware, mesh_obstacle=_mesh_obstacle(hardware))
    has_chips = hardware.tpu and hardware.tpu.chips and not hardware.tpu.holder
    if (
        has_chips
        and not (devices or hardware.mesh_obstacle)
        and hardware.builds.can_reach("jax", "TPU")
    ):
        from tfdist.hardware import jax_devices

        return jax_devices.probe(hardware)
    return hardware


def short_name(device: str) -> str:
    """Shorten a full TensorFlow device name to its kind and index, as in "GPU:0"."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}"


def _mesh_obstacle(hardware: Hardware) -> MeshObstacle | None:
    """Return why a JAX mesh cannot use TensorFlow's devices, or None.

    This must not start JAX, which takes memory on each GPU and must first join the ranks.
    """
    if hardware.reached == "TPU":
        return "TPU taken"
    if "jax" not in hardware.builds.backends:
        return "no JAX"
    if hardware.reached != "GPU":
        return None if hardware.xla_linked else "no XLA"
    if not hardware.builds.can_reach("jax", "GPU"):
        return "no CUDA"
    grows = map(tf.config.experimental.get_memory_growth, tf.config.get_visible_devices("GPU"))
    shares = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true" or all(grows)
    return None if shares else "GPU memory taken"


def _least_gpu_memory(gpus: tuple[Gpu, ...]) -> int | None:
    """Return the usable memory of the smallest GPU that TensorFlow sees.

    Other cards are ignored, since a host may also have a small one for its display.
    """
    by_name = {gpu.name: int(USABLE_SHARE * (gpu.memory_bytes or 0)) for gpu in gpus}
    sizes: list[int] = []
    for card in tf.config.get_visible_devices("GPU"):
        if parts := tf.config.get_logical_device_configuration(card):
            sizes += [int(part.memory_limit * 2**20) for part in parts]
        else:
            name = tf.config.experimental.get_device_details(card).get("device_name")
            sizes.append(by_name.get(name, 0))
    return min(filter(None, sizes), default=None)


def _configured_cpu_devices() -> int:
    cpu = tf.config.list_physical_devices("CPU")[0]
    return len(tf.config.get_logical_device_configuration(cpu) or ())


def _split_cpu(count: int) -> None:
    if _configured_cpu_devices() == count:
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration() for _ in range(count)]
        )
        # Otherwise Keras would create the weights on a GPU that the rehearsal does not use.
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError as error:
        raise too_late_for_cpu_devices("TensorFlow", count) from error


def _turn_on_memory_growth() -> None:
    try:
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    except (RuntimeError, ValueError):
        # TensorFlow has started, or the user split a GPU. One process trains either way.
        pass


@functools.cache
def _xla_is_linked(device: str) -> bool:
    """Return whether XLA runs on `device`, by trying it.

    `tf.test.is_built_with_xla()` says True even on builds that lack it.
    """
    with tf.init_scope(), tf.device(device):
        one = tf.constant(1.0)
        # A concrete function runs compiled even under `run_functions_eagerly`.
        double = tf.function(lambda x: x + x, jit_compile=True, autograph=False)
        try:
            double.get_concrete_function(one)(one)
        except tf.errors.OpError:
            return False
    return True
