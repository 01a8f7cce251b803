"""Joining the launcher's job, once per process, for every strategy that can work.

`setup` runs before a strategy is chosen, so it prepares them all. On the TensorFlow backend,
multi_worker and the mesh open their ports only when they run.
"""

from __future__ import annotations

import functools
import importlib
import os
import socket
import sys
import warnings
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from tfdist.cluster import addresses, links
from tfdist.cluster.team import Ranks, Team
from tfdist.cluster.watchdog import Watchdog
from tfdist.errors import JobError, TfdistWarning
from tfdist.hardware import launcher
from tfdist.hardware.backend import loaded_backend
from tfdist.hardware.description import Hardware
from tfdist.hardware.detect import describe_machine, detect_hardware, devices_module
from tfdist.hardware.gpus import visible_gpus
from tfdist.planning.job_checks import horovod_obstacle

_WORKER_MODULES = {"tensorflow": "tf_workers", "jax": "jax_workers"}
_MPI_ABIS = {"Open MPI": "openmpi", "MPICH": "mpich"}


@dataclass
class Membership:
    """The result of joining a job: the team of ranks, and what joining revealed."""

    team: Team = field(default_factory=Team)
    # Values for the fields of `Hardware`.
    facts: dict[str, Any] = field(default_factory=dict)


def joined_hardware(backend: str) -> Hardware:
    """Join the job, and return `detect_hardware`'s result plus what joining revealed."""
    facts = join(backend).facts  # first, because detection starts the backend
    return replace(detect_hardware(backend), **facts)


def join(backend: str) -> Membership:
    """Join the launcher's job, if there is one, and wait for every rank.

    A strategy that cannot work is only recorded here. The checks report it, with the fix.
    """
    job = launcher.current_job()
    return _join(backend, job) if job.size > 1 else Membership()


def start_mesh() -> None:
    """Start `jax.distributed` among the job's ranks, unless it runs. Every rank must call this.

    Raises:
        JobError: If JAX's backend has started on any rank, or the ranks have not joined.
    """
    job = launcher.current_job()
    if job.size == 1 or _workers("jax").is_running():
        return
    team = join(str(loaded_backend())).team
    if team.size == 1:
        raise JobError(f"The {job.size} ranks have not joined. `tfdist doctor` names the cause.")
    if not _start_cluster(_workers("jax"), job, team):
        raise JobError(
            "A mesh cannot span the ranks, because JAX was already in use on one of them. Compute "
            'nothing with JAX before this call, or pass strategy="multi_worker".'
        )


@functools.cache
def _join(backend: str, job: launcher.Job) -> Membership:
    machine = replace(describe_machine(), backend=backend)
    os.environ.setdefault(launcher.MPI_YIELDS, "1")  # see `horovod.start`
    if job.rank:  # the chief shows the same warnings
        warnings.filterwarnings("ignore", category=TfdistWarning, append=True)
    try:
        devices_module(backend).pin_gpu(launcher.local_rank(job), len(machine.gpus))
    except RuntimeError:
        return Membership(facts={"unjoined": "late"})
    framework = _framework(machine)
    workers = _workers(framework) if framework else None
    if job.launcher != "TF_CONFIG":
        team, bulk, unjoined = _start_through_mpi(job, workers)
    else:
        team, bulk, unjoined = _start_through_tf_config(job, workers)
    joined = [] if unjoined or machine.tpu else ["multi_worker"]
    facts: dict[str, Any] = {"unjoined": unjoined}

    usable = framework == "tensorflow" and job.launcher != "TF_CONFIG"
    usable = usable and machine.horovod is not None and horovod_obstacle(machine) is None
    if all((team or Team()).gather("looking for Horovod", usable)) and machine.horovod:
        from tfdist.cluster import horovod

        failure = horovod.start(job, team or Team())
        facts["horovod"] = replace(machine.horovod, failure=failure)
        if not failure:
            joined.append("horovod")
            bulk = horovod.broadcast
            team = team or _form_team(job, horovod.gather_text(launcher.own_host(job)), bulk)
    if team is None:
        return Membership(facts=facts)
    if all(team.gather("looking for JAX", _can_start_mesh(machine))):
        joined.append("mesh")
    facts |= {"joined": tuple(joined), **_share_of_host(job, team)}
    team.start(bulk)
    return Membership(team, facts)


def _share_of_host(job: launcher.Job, team: Team) -> dict[str, Any]:
    own = socket.gethostname()
    ranks = team.gather("naming its host", (own, visible_gpus(os.environ)))
    here = [gpus for host, gpus in ranks if host == own]
    return {
        "processes_here": len(here),
        "visible_gpus": len(set().union(*here)) or None,
        "binding": launcher.narrow_binding(job, len(here)),
    }


def _framework(machine: Hardware) -> str | None:
    """Return the framework whose cluster must start in `setup`. Only JAX joins TPU hosts."""
    if machine.backend == "jax" or not machine.tpu:
        return machine.backend
    builds = machine.builds
    return "jax" if "jax" in builds.backends and not builds.can_reach("tensorflow", "TPU") else None


def _workers(framework: str) -> ModuleType:
    """Return a module with `is_running`, `can_start`, `start` and `broadcast`."""
    return importlib.import_module(f"tfdist.cluster.{_WORKER_MODULES[framework]}")


def _can_start_mesh(machine: Hardware) -> bool:
    installed = "jax" in machine.builds.backends
    return installed and (sys.modules.get("jax") is None or _workers("jax").can_start())


# The team, its broadcast for bulk data, and why the framework's cluster did not start, or None.
_Started = tuple[Ranks | None, links.Broadcast, str | None]


def _start_through_tf_config(job: launcher.Job, workers: ModuleType | None) -> _Started:
    if workers is None or not workers.can_start():
        return None, bytes, "late" if workers else None
    listed = launcher.tf_config()[0]
    hosts = list(map(launcher.host_of, listed))
    workers.start(listed, job.rank, _prepare_network(job, hosts))
    return _form_team(job, hosts, workers.broadcast), workers.broadcast, None


def _start_through_mpi(job: launcher.Job, workers: ModuleType | None) -> _Started:
    if job.launcher == "horovodrun":  # over Gloo; over MPI it looks like mpirun
        return None, bytes, "alone"
    if abi := _MPI_ABIS.get(str(job.launcher)):  # with two MPIs installed, mpi4py may guess wrong
        os.environ.setdefault("MPI4PY_MPIABI", abi)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        return None, bytes, repr(error)
    if MPI.COMM_WORLD.Get_size() != job.size:
        return None, bytes, "alone"

    def broadcast(data: bytes) -> bytes:
        buffer = bytearray(data)
        for start in range(0, len(buffer), 1 << 30):  # MPI counts in 32 bits
            MPI.COMM_WORLD.Bcast(memoryview(buffer)[start : start + (1 << 30)])
        return bytes(buffer)

    team = _form_team(job, MPI.COMM_WORLD.allgather(launcher.own_host(job)), broadcast)
    is_late = workers is not None and not _start_cluster(workers, job, team)
    return team, broadcast, "late" if is_late else None


def _start_cluster(workers: ModuleType, job: launcher.Job, team: Team) -> bool:
    """Start a framework's cluster on free ports. Return False if it is too late on any rank."""
    if not all(team.gather("starting", workers.can_start())):
        return False
    host = launcher.own_host(job)
    ip = _prepare_network(job, team.gather("naming its address", host))
    with socket.socket(addresses.family_of(ip)) as free:
        free.bind((ip, 0))  # held until all have one, so that no two get the same
        chosen = team.gather("choosing a port", addresses.with_port(host, free.getsockname()[1]))
    workers.start(chosen, job.rank, ip)
    return True


def _prepare_network(job: launcher.Job, hosts: list[str]) -> str:
    """Bypass any proxy for gRPC, and return the one IP address that this rank should listen on."""
    addresses.bypass_proxy(hosts)
    return _listening_ip(job, hosts)


def _listening_ip(job: launcher.Job, hosts: list[str]) -> str:
    ip = addresses.job_ip(hosts[job.rank], hosts)
    if ip is None:
        variable = "TF_CONFIG" if job.launcher == "TF_CONFIG" else "TFDIST_HOST"
        raise JobError(
            f'Rank {job.rank} is to be reached at "{hosts[job.rank]}", which is not an address of '
            f"its host. Give that host's IP address in {variable}."
        )
    return ip


def _form_team(job: launcher.Job, hosts: list[str], broadcast: links.Broadcast) -> Ranks:
    host = hosts[job.rank]
    if addresses.is_loopback(host):  # NCCL's ranks find one another through ports of their own
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    for_work, for_watch = links.connect(job, host, _listening_ip(job, hosts), broadcast, count=2)
    return Ranks(job.rank, job.size, for_work, Watchdog(job.rank, job.size, for_watch))
