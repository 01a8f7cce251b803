"""The cluster of a MultiWorkerMirroredStrategy, and sums over its workers."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context  # nothing public says whether TensorFlow has started

from tfdist.hardware.launcher import current_job

# Far from the keys that the strategy hands out by itself.
_GROUP_KEYS = {"CPU": 1 << 20, "GPU": (1 << 20) + 1}
_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)
_strategies: list[tf.distribute.Strategy] = []


def can_start() -> bool:
    return _is_running() or context.context()._context_handle is None


def start(addresses: list[str], rank: int) -> bool:
    """False if it is too late."""
    if can_start() and not _is_running():
        resolvers = tf.distribute.cluster_resolver
        # Read from TF_CONFIG, the tasks have the names that the user's own strategy would use.
        resolver = resolvers.TFConfigClusterResolver()
        if current_job().launcher != "TF_CONFIG":
            cluster = tf.train.ClusterSpec({"worker": addresses})
            resolver = resolvers.SimpleClusterResolver(cluster, task_type="worker", task_id=rank)
        _strategies.append(tf.distribute.MultiWorkerMirroredStrategy(resolver))
    return _is_running()


def all_sum(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    """Exchanges must run one after another, in one order on all ranks."""
    with tf.device(device):
        arguments = _arguments(value, device, gathers=False)
        return tf.raw_ops.CollectiveReduceV2(**arguments, merge_op="Add", final_op="Id")


def all_gather(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.raw_ops.CollectiveGatherV2(**_arguments(value, device, gathers=True))


def _arguments(value: tf.Tensor, device: str, gathers: bool) -> dict[str, Any]:
    # TensorFlow ties an instance's key to one kind of exchange of one shape, so they make the key.
    kind = _DTYPES.index(value.dtype) + len(_DTYPES) * gathers
    number = tf.size(value, tf.int64) * 2 * len(_DTYPES) + kind
    return {
        "input": value,
        "group_size": current_job().size,
        "group_key": _GROUP_KEYS[device.partition(":")[0]],
        "instance_key": tf.cast(number % (1 << 30) + (1 << 30), tf.int32),
        "ordering_token": [],
        "communication_hint": "nccl" if device.startswith("GPU") else "ring",
    }


def broadcast(data: bytes) -> bytes:
    own = np.frombuffer(data + bytes(-len(data) % 8), "int64") * (current_job().rank == 0)
    return all_sum(tf.constant(own), "broadcast", "CPU:0").numpy().tobytes()[: len(data)]


def _is_running() -> bool:
    return context.context().coordination_service is not None
