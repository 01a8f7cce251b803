"""This process's place in a job that a launcher started."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from tfdist.errors import HardwareError

_RANK_AND_SIZE_VARIABLES = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE"),
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # SLURM_NTASKS is set without srun too
}


class Job(NamedTuple):
    rank: int = 0
    size: int = 1
    launcher: str | None = None


def current_job() -> Job:
    environ = os.environ
    for launcher, (rank, size) in _RANK_AND_SIZE_VARIABLES.items():
        if rank in environ and size in environ:
            return Job(int(environ[rank]), int(environ[size]), launcher)
    return _from_tf_config(environ["TF_CONFIG"]) if environ.get("TF_CONFIG") else Job()


def _from_tf_config(text: str) -> Job:
    try:
        config = json.loads(text)
        cluster, task = config.get("cluster", {}), config.get("task", {})
        chiefs, workers = len(cluster.get("chief", ())), len(cluster.get("worker", ()))
        rank = int(task.get("index", 0)) + (chiefs if task.get("type") == "worker" else 0)
    except (AttributeError, TypeError, ValueError) as error:
        raise HardwareError(
            f"TF_CONFIG cannot be read ({error}). Unset it, or set it to JSON such as "
            '{"cluster": {"worker": ["host:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return Job(rank, chiefs + workers, "TF_CONFIG") if chiefs + workers else Job()
