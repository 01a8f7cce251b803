"""Which builds of the frameworks are installed, read without importing any."""

from __future__ import annotations

import csv
import functools
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from tfdist.hardware.description import Builds

# These distributions all install into the same `tensorflow` folder.
_TENSORFLOWS = (
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-tpu",
    "tensorflow-rocm",
    "tf-nightly",
    "tf-nightly-cpu",
)
_OTHERS = (
    "keras",
    "tf-keras",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "libtpu",
    "libtpu-nightly",
    "horovod",
    "mpi4py",
)
_LIBRARY = "tensorflow/libtensorflow_cc.so.2"


@functools.cache
def find_builds(path: tuple[str, ...]) -> Builds:
    """Return the framework distributions installed on `path`, a search path like `sys.path`."""
    found = {
        name: distribution
        for name in (*_TENSORFLOWS, *_OTHERS)
        if (distribution := next(iter(metadata.distributions(name=name, path=list(path))), None))
    }
    tensorflows = [name for name in _TENSORFLOWS if name in found]
    if len(tensorflows) > 1:
        # A build further down the path is shadowed, and does no harm.
        folders = {name: Path(str(found[name].locate_file(""))) for name in tensorflows}
        first = next(folder for folder in map(Path, path) if folder in folders.values())
        tensorflows = [name for name in tensorflows if folders[name] == first]
        tensorflows.sort(key=lambda name: not _owns_library(found[name]))
    elif not tensorflows and getattr(PathFinder.find_spec("tensorflow", path), "origin", None):
        tensorflows = ["tensorflow"]  # a vendor's build, under a name of its own
    versions = tuple((name, distribution.version) for name, distribution in found.items())
    return Builds(versions, tuple(tensorflows))


def _owns_library(distribution: metadata.Distribution) -> bool:
    library = Path(str(distribution.locate_file(_LIBRARY)))
    # Not `distribution.files`, which is slow on ten thousand headers.
    record = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    sizes = [row[2] for row in record if row[:1] == [_LIBRARY]]
    return library.exists() and sizes == [str(library.stat().st_size)]
