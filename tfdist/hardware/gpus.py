"""Finding NVIDIA GPUs, whether or not a framework reaches them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pynvml

from tfdist.hardware import pci
from tfdist.hardware.description import Gpu

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"  # a card's sound chip and a board's switches have the same vendor


@functools.cache
def find_gpus(root: Path) -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        cards = [pci.attribute(folder, "class") for folder in pci.devices_of(_NVIDIA, root)]
        driverless = Gpu("NVIDIA GPU", has_driver=False)
        return tuple(driverless for kind in cards if kind.startswith(_DISPLAY_CLASS))
    try:
        indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices]
        return tuple(_describe(handle) for handle in handles if handle is not None)
    finally:
        pynvml.nvmlShutdown()


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of the GPUs that CUDA_VISIBLE_DEVICES leaves to this process.

    Their numbers would not do: under Slurm each rank may know its own GPU as number 0.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        handles = {str(i): _ask(pynvml.nvmlDeviceGetHandleByIndex, i) for i in indices}
        uuids = {i: _ask(pynvml.nvmlDeviceGetUUID, h) or i for i, h in handles.items() if h}
    finally:
        pynvml.nvmlShutdown()
    visible = []
    for entry in map(str.strip, environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).split(",")):
        named = [uuid for uuid in uuids.values() if entry[:4] == "GPU-" and uuid.startswith(entry)]
        if entry in uuids or len(named) == 1:
            visible.append(uuids.get(entry) or named[0])
        elif entry.startswith("MIG-"):  # a part of a card
            visible.append(entry)
        else:
            break  # as CUDA does
    return visible


def _describe(handle: Any) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    nvlink = any(_ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in links)
    return Gpu(
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        memory_bytes=None if memory is None else int(memory.total),
        compute_capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        link="NVLink" if nvlink else "PCIe",
    )


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return an NVML query's result, or None if the card lacks it or a container forbids it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
