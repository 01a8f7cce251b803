"""The machine as one immutable value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

MeshObstacle = Literal["no JAX", "no CUDA", "no XLA", "GPU memory taken", "TPU taken"]


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU. With no driver, only that it is there is known."""

    name: str
    memory_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    link: str = "PCIe"  # or "NVLink"
    has_driver: bool = True


@dataclass(frozen=True)
class Process:
    pid: int
    name: str


@dataclass(frozen=True)
class Tpu:
    generation: str | None
    # 0 where the environment promises a TPU, but no chip can be seen.
    chips: int
    # Another process that has it open.
    holder: Process | None = None

    def __str__(self) -> str:
        return f"TPU {self.generation}" if self.generation else "TPU"


@dataclass(frozen=True)
class Builds:
    """The installed distributions that determine which accelerators a backend can use."""

    versions: tuple[tuple[str, str], ...] = ()
    # The distributions installed into the `tensorflow` folder. The first owns the files there.
    tensorflows: tuple[str, ...] = ()

    def version(self, name: str) -> str | None:
        return dict(self.versions).get(name)

    @property
    def tensorflow(self) -> str | None:
        return self.tensorflows[0] if self.tensorflows else None

    @property
    def backends(self) -> tuple[str, ...]:
        installed = {"tensorflow": self.tensorflow, "jax": self.version("jax")}
        return tuple(backend for backend, build in installed.items() if build)

    def can_reach(self, backend: str, kind: str) -> bool:
        """Return whether a backend is built for a "GPU" or "TPU". Its libraries may be missing."""
        names = {name for name, _ in self.versions}
        if backend not in self.backends:
            return False
        if kind == "TPU":
            built = backend == "jax" or self.tensorflow == "tensorflow-tpu"
            return built and bool(names & {"libtpu", "libtpu-nightly"})
        if backend == "jax":
            return any(name.startswith("jax-cuda") for name in names)
        return not str(self.tensorflow).endswith(("-cpu", "-tpu"))


@dataclass(frozen=True)
class Horovod:
    """What an installed Horovod was built with."""

    tensorflow: str | None = None  # its version
    mpi: str | None = None  # "Open MPI", "MPICH" or "another MPI"
    nccl: bool = False
    # Why it did not start, if that was tried.
    failure: str | None = None


@dataclass(frozen=True)
class Hardware:
    # Keras's backend. It is None, and `accelerators` is empty, until one is loaded.
    backend: str | None = None
    # As in ("GPU:0", "GPU:1"). Logical CPU devices that stand in for accelerators count.
    accelerators: tuple[str, ...] = ()
    # The bytes that one device may use; None where that is not known.
    device_memory: int | None = None
    # Whether XLA runs on `first_device`.
    xla_linked: bool = True
    # Why the backend failed to load or to start its devices.
    failure: str | None = None
    # The user's own setting that keeps the backend on the CPU.
    hidden_by: str | None = None
    # On TensorFlow, why a mesh cannot use `accelerators`. If None, a TPU is reached through JAX.
    mesh_obstacle: MeshObstacle | None = None

    cpus: int = 1
    gpus: tuple[Gpu, ...] = ()
    tpu: Tpu | None = None
    notebook: str | None = None  # "Kaggle" or "Colab"
    launcher: str | None = None
    processes: int = 1
    # The strategies by which this process has joined the others, and the processes on its host.
    joined: tuple[str, ...] = ()
    processes_here: int = 1
    # The cores that the launcher has bound this rank to, if they are fewer than its share.
    binding: int | None = None
    # How many of this host's GPUs the job may use.
    visible_gpus: int | None = None
    # Why this process has not joined by "multi_worker": "late", "alone" in MPI's world, "declined"
    # by TFDIST_HOROVOD_ONLY, or else the error from importing mpi4py.
    unjoined: str | None = None
    horovod: Horovod | None = None
    builds: Builds = field(default_factory=Builds)

    @property
    def reached(self) -> str | None:
        """The kind of the usable accelerators: "GPU", "TPU", or "CPU" for logical CPU devices."""
        return kind_of(self.accelerators[0]) if self.accelerators else None

    @property
    def present(self) -> str | None:
        """The kind of accelerator that is in the machine, reached or not."""
        return "TPU" if self.tpu else "GPU" if self.gpus else None

    @property
    def first_device(self) -> str:
        """The device that holds a model, and trains it alone. On TensorFlow it is never a TPU."""
        on_host = not self.accelerators or (self.backend, self.reached) == ("tensorflow", "TPU")
        return "CPU:0" if on_host else self.accelerators[0]


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def is_cpu(device: str) -> bool:
    return kind_of(device) == "CPU"
