"""Finding NVIDIA GPUs, whether or not a framework reaches them."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
    """None where the card lacks the feature, or a container is not allowed to know."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
