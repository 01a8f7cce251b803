"""This process's place in a job that a launcher started."""

from __future__ import annotations

import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tfdist.errors import HardwareError

# When this is "1", Open MPI yields the core while it waits.
MPI_YIELDS = "OMPI_MCA_mpi_yield_when_idle"
# Enough for the step, the input and the collectives' thread to run side by side.
_CORES_FOR_A_RANK = 3


class _Variables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


_LAUNCHERS = {
    "Open MPI": _Variables(
        *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    ),
    "MPICH": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "horovodrun": _Variables(
        "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"
    ),
    # SLURM_NTASKS is set without srun too.
    "Slurm": _Variables(
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
    ),
}


class Job(NamedTuple):
    rank: int = 0
    size: int = 1
    launcher: str | None = None


def current_job() -> Job:
    environ = os.environ
    found = [name for name, each in _LAUNCHERS.items() if environ.keys() >= {each.rank, each.size}]
    if found[:1] == ["MPICH"] and "Slurm" in found and "MPI_LOCALRANKID" not in environ:
        found = ["Slurm"]  # `srun --mpi=pmi2` sets MPICH's variables, whichever MPI it starts
    job = Job()
    if found and not (found[0] == "Slurm" and _is_in_slurm_shell()):
        names = _LAUNCHERS[found[0]]
        job = Job(int(environ[names.rank]), int(environ[names.size]), found[0])
    if job.size > 1 and job.launcher != "Slurm":
        return job
    # srun, or mpirun with one process, is also how the processes of a TF_CONFIG get started.
    addresses, rank = tf_config()
    if len(addresses) > 1 or (addresses and job.launcher is None):
        return Job(rank, len(addresses), "TF_CONFIG")
    return job


def _is_in_slurm_shell() -> bool:
    """Return whether this process was started by hand in `srun --pty bash`, with idle peers."""
    environ = os.environ
    task = environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    # A job that is launched from that shell inherits its variable, but has no terminal.
    try:
        return task != str(os.getpid()) and "/pts/" in os.readlink(f"/proc/{task}/fd/0")
    except OSError:
        return True


def local_rank(job: Job) -> int:
    """Return this process's rank among the job's processes on its host."""
    if job.launcher in _LAUNCHERS:
        return int(os.environ.get(_LAUNCHERS[job.launcher].local_rank, job.rank))
    hosts = [host_of(address) for address in tf_config()[0]]
    return hosts[: job.rank].count(hosts[job.rank])


def local_size(job: Job) -> int:
    """Return how many of the job's processes are on this host; for Slurm, on the first host."""
    if job.launcher in _LAUNCHERS:
        count = re.match(r"[1-9]\d*", os.environ.get(_LAUNCHERS[job.launcher].local_size, ""))
        return int(count[0]) if count else 1
    hosts = [host_of(address) for address in tf_config()[0]]
    return hosts.count(hosts[job.rank]) if hosts else 1


def narrow_binding(job: Job, ranks_here: int) -> int | None:
    """Return how many cores this rank is bound to, if they are fewer than its share."""
    if sys.platform != "linux":
        return None
    bound, present = len(os.sched_getaffinity(0)), os.cpu_count() or 1

    def count_allowed() -> int:  # on a thread of its own, since a binding belongs to a thread
        with suppress(OSError):
            os.sched_setaffinity(0, range(present))
        return len(os.sched_getaffinity(0))

    with ThreadPoolExecutor(1) as thread:
        share = thread.submit(count_allowed).result() // ranks_here
    if job.launcher == "Slurm":  # which by default allows a job only one core for each task
        share = max(share, min(_CORES_FOR_A_RANK, present // ranks_here))
    return bound if bound < share else None


def own_host(job: Job) -> str:
    """Return the host name by which the other ranks reach this one."""
    if job.launcher not in _LAUNCHERS:
        return host_of(tf_config()[0][job.rank])
    one_host = os.environ.get(_LAUNCHERS[job.launcher].local_size) == str(job.size)
    return os.environ.get("TFDIST_HOST") or ("127.0.0.1" if one_host else socket.gethostname())


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def tf_config() -> tuple[list[str], int]:
    """Return the addresses in TF_CONFIG, the chief's first, and this process's index among them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        chiefs, workers = list(cluster.get("chief", ())), list(cluster.get("worker", ()))
        rank = int(task.get("index", 0)) + (len(chiefs) if task.get("type") == "worker" else 0)
        if (chiefs or workers) and rank not in range(len(chiefs + workers)):
            raise ValueError("the task's index is not in the cluster")
    except (AttributeError, TypeError, ValueError) as error:
        raise HardwareError(
            f"TF_CONFIG cannot be read ({error}). Unset it, or set it to JSON such as "
            '{"cluster": {"worker": ["host:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return chiefs + workers, rank
