"""Putting the description of this machine together. Nothing here uses the network."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from tfdist.hardware.builds import find_builds
from tfdist.hardware.description import Hardware
from tfdist.hardware.gpus import find_gpus
from tfdist.hardware.horovod import find_horovod
from tfdist.hardware.launcher import current_job, local_size
from tfdist.hardware.memory import host_memory, overridden_memory
from tfdist.hardware.tpu import find_tpu

ROOT = Path("/")

# Kaggle first: its images are built on Colab's, and keep their variables.
_NOTEBOOK_VARIABLES = {
    "Kaggle": ("KAGGLE_KERNEL_RUN_TYPE", "ISTPUVM"),
    "Colab": ("COLAB_RELEASE_TAG", "COLAB_TPU_1VM"),
}
_DEVICE_MODULES = {"tensorflow": "tf_devices", "jax": "jax_devices"}


def describe_machine() -> Hardware:
    """Describe the machine from files and the environment, without loading a framework."""
    environ, job = os.environ, current_job()
    notebooks = (host for host, names in _NOTEBOOK_VARIABLES.items() if environ.keys() & names)
    hides_gpus = environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    gpus = find_gpus(ROOT)
    return Hardware(
        cpus=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        gpus=gpus,
        tpu=find_tpu(ROOT, environ),
        hidden_by="CUDA_VISIBLE_DEVICES" if gpus and hides_gpus else None,
        notebook=next(notebooks, None),
        launcher=job.launcher,
        processes=job.size,
        horovod=find_horovod(tuple(sys.path)),
        builds=find_builds(tuple(sys.path)),
    )


def detect_hardware(backend: str) -> Hardware:
    """Describe the machine and the devices that a loaded backend reaches, which fixes them."""
    hardware: Hardware = devices_module(backend).probe(replace(describe_machine(), backend=backend))
    return replace(hardware, device_memory=overridden_memory() or _device_memory(hardware))


def _device_memory(hardware: Hardware) -> int | None:
    if hardware.reached in ("GPU", "TPU"):
        return hardware.device_memory
    host = host_memory(ROOT)
    return host and host // (max(1, len(hardware.accelerators)) * local_size(current_job()))


def devices_module(backend: str) -> ModuleType:
    """Return the backend's module with `configure`, `pin_gpu` and `probe`."""
    return importlib.import_module(f"tfdist.hardware.{_DEVICE_MODULES[backend]}")
