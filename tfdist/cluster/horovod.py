"""Horovod's collectives. Its Keras wrappers do not work under Keras 3, and are not used."""

from __future__ import annotations

import importlib
import os
from types import ModuleType

import numpy as np
import tensorflow as tf

from tfdist.cluster.team import Team
from tfdist.hardware.launcher import MPI_YIELDS, Job


def start(job: Job, team: Team) -> str | None:
    """Initialize Horovod. Return the reason if it cannot run, or None.

    `hvd.init` waits for every rank, so the ranks first confirm that they all imported it.
    """
    try:
        hvd, failure = _horovod(), None
    except Exception as error:  # a broken build raises anything at all
        failure = f"on rank {job.rank}, {' '.join(str(error).split()).rstrip('.')}"
    if failure := next(filter(None, team.gather("loading Horovod", failure)), None):
        return failure
    # Horovod waits 1 ms a cycle to fuse tensors. Ours are already fused, so that is pure delay.
    # With no wait its thread spins, which is free only if MPI yields the CPU.
    if job.launcher == "Open MPI" and os.environ.get(MPI_YIELDS) == "1":
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0")
    hvd.init()
    if hvd.size() != job.size:
        return f"its MPI sees {hvd.size()} of the {job.size} processes that {job.launcher} started"
    return None


def all_sum(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    """Sum a tensor over all ranks. Horovod matches the ranks' tensors by `name`."""
    hvd = _horovod()
    with tf.device(device if hvd.nccl_built() else "CPU:0"):
        return hvd.allreduce(value, op=hvd.Sum, name=name, ignore_name_scope=True)


def all_gather(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    hvd = _horovod()
    with tf.device(device if hvd.nccl_built() else "CPU:0"):
        return hvd.allgather(value, name=f"{name}_gather", ignore_name_scope=True)


def broadcast(data: bytes) -> bytes:
    with tf.device("CPU:0"):
        return _horovod().broadcast(np.frombuffer(data, "uint8"), 0, "tfdist").numpy().tobytes()


def gather_text(text: str) -> list[str]:
    with tf.device("CPU:0"):
        return list(_horovod().allgather_object(text, name="tfdist_text"))


def _horovod() -> ModuleType:
    return importlib.import_module("horovod.tensorflow")
