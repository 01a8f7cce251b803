"""This process's place in a job that a launcher started."""

from __future__ import annotations

import os
from typing import NamedTuple

_RANK_AND_SIZE_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("PMI_RANK", "PMI_SIZE"),  # MPICH
    ("HOROVOD_RANK", "HOROVOD_SIZE"),  # horovodrun over Gloo
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # srun; SLURM_NTASKS is set without it too
)


class Job(NamedTuple):
    rank: int = 0
    size: int = 1


def current_job() -> Job:
    for rank, size in _RANK_AND_SIZE_VARIABLES:
        if rank in os.environ and size in os.environ:
            return Job(int(os.environ[rank]), int(os.environ[size]))
    return Job()
