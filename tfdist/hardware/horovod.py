"""What Horovod was built with, read from its files: loading it would load its MPI for good."""

from __future__ import annotations

import functools
import json
import re
from importlib.machinery import PathFinder
from pathlib import Path

from tfdist.hardware.description import Hardware, Horovod

# MPIs that share a library's name share its binary interface, as Intel's and MPICH do.
_MPIS = {"libmpi.so.40": "Open MPI", "libmpi.so.12": "MPICH", "libmpich.so.12": "MPICH"}


def horovod_reaches_devices(hardware: Hardware) -> bool:
    """Return whether Horovod sums on the devices. Without NCCL, GPU tensors go via the host."""
    return hardware.horovod is not None and (hardware.reached != "GPU" or hardware.horovod.nccl)


@functools.cache
def find_horovod(path: tuple[str, ...]) -> Horovod | None:
    """Describe the Horovod installed on `path`, a search path like `sys.path`, or return None."""
    origin = getattr(PathFinder.find_spec("horovod", path), "origin", None)
    if origin is None:
        return None
    folder = Path(origin).parent
    try:
        tensorflow = json.loads((folder / "metadata.json").read_bytes())["tensorflow"]
        library = next(folder.glob("tensorflow/mpi_lib*")).read_bytes()
    except (KeyError, OSError, StopIteration, ValueError):
        return Horovod()
    linked = (name.decode() for name in re.findall(rb"libmpi\w*\.so\.\d+", library))
    mpi = next((_MPIS[name] for name in linked if name in _MPIS), None)
    return Horovod(
        tensorflow=tensorflow,
        mpi=mpi or ("another MPI" if b"MPI_Allreduce" in library else None),
        nccl=b"ncclAllReduce" in library,
    )
