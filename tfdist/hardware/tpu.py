"""Finding a TPU from local files. Every other way asks a cloud's metadata server."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tfdist.hardware import pci
from tfdist.hardware.description import Process, Tpu
from tfdist.hardware.memory import USABLE_SHARE

_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v2/v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_V2_OR_V3 = {"0x004e": "v2", "0x004f": "v3"}
# GB per device as TensorFlow lists them, from JAX's jax/_src/pallas/mosaic/tpu_info.py.
_CORE_GB = {"v2": 8, "v3": 17.2, "v4": 34.4, "v5e": 17.2, "v5p": 103, "v6e": 34.4, "7x": 103}
_TPU_IMAGE_VARIABLES = ("ISTPUVM", "COLAB_TPU_1VM")


def find_tpu(root: Path, environ: Mapping[str, str]) -> Tpu | None:
    # The vendor also makes the network card and the disks of every machine in its cloud.
    functions = [f for f in pci.devices_of(_GOOGLE, root) if _generation(f)]
    files = list(root.glob("dev/accel[0-9]*"))
    if not functions and not files:
        promised = any(environ.get(name, "0") not in ("", "0") for name in _TPU_IMAGE_VARIABLES)
        return Tpu(None, chips=0) if promised else None
    # A chip may show as several functions of one address. A sandbox may show only the files.
    chips = len({function.name.rpartition(".")[0] for function in functions}) or len(files)
    files = files or list(root.glob("dev/vfio/[0-9]*"))
    holder = _holder(root, {f"/{file.relative_to(root)}" for file in files})
    return Tpu(_generation(functions[0]) if functions else None, chips, holder)


def core_memory(tpu: Tpu) -> int | None:
    """Return the bytes that a TPU core may use. JAX reports them itself; TensorFlow does not."""
    return int(_CORE_GB.get(str(tpu.generation), 0) * 1e9 * USABLE_SHARE) or None


def _generation(function: Path) -> str | None:
    generation = _GENERATIONS.get(pci.attribute(function, "device"))
    if generation == "v2/v3":
        return _V2_OR_V3.get(pci.attribute(function, "subsystem_device"), generation)
    return generation


def _holder(root: Path, files: set[str]) -> Process | None:
    holders = [
        Process(int(folder.name), pci.attribute(folder, "comm"))
        for folder in sorted(root.glob("proc/[0-9]*"))
        if files & _open_files(folder)
    ]
    # A child that was forked from the holder has the files open too.
    ours = any(holder.pid == os.getpid() for holder in holders)
    return holders[0] if holders and not ours else None


def _open_files(process: Path) -> set[str]:
    files = set()
    with suppress(OSError):  # it has ended, or is another user's
        for link in (process / "fd").iterdir():
            with suppress(OSError):
                files.add(os.readlink(link))
    return files
