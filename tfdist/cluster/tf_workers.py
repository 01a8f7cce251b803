"""Starting TensorFlow's multi-worker cluster, and collectives over its workers."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context  # the public strategy cannot start without listening

from tfdist.cluster import listener
from tfdist.cluster.addresses import port_of, with_port
from tfdist.errors import JobError, warn
from tfdist.hardware.launcher import current_job, host_of

# Far from the keys that the strategy hands out by itself.
_GROUP_KEYS = {"CPU": 1 << 20, "GPU": (1 << 20) + 1}
_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)
# The server's socket, until the first exchange opens it.
_unopened: list[listener.Listener] = []


def is_running() -> bool:
    return context.context()._collective_ops_server_def is not None


def can_start() -> bool:
    return is_running() or context.context()._context_handle is None


def start(addresses: list[str], rank: int, ip: str) -> None:
    """Start TensorFlow as one task of a cluster. It listens on `ip`, from the first exchange on."""
    if is_running():
        return
    cluster, kind, index = {"worker": list(addresses)}, "worker", rank
    if current_job().launcher == "TF_CONFIG":  # with the names that the user's strategy would use
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec().as_dict()
        kind, index = resolver.task_type, resolver.task_id
    own = addresses[rank]
    if not listener.can_move():
        warn(
            f"On this system TensorFlow's server listens on port {port_of(own)} of every "
            "interface, and whoever reaches it can run code. Close that port with a firewall."
        )
        _start_server(cluster, kind, index)
        return
    cluster[kind][index] = with_port(host_of(own), 0)
    before = listener.listening()
    _start_server(cluster, kind, index)
    # On a host with no dual-stack sockets there is one for each version of IP.
    sockets = [listener.Listener(each) for each in sorted(listener.listening() - before)]
    try:
        sockets[0].bind(ip, port_of(own))
    except OSError as error:
        raise JobError(f"Rank {rank} cannot listen at {own} ({error}). Use another port.") from None
    _unopened.append(sockets[0])


def _start_server(cluster: dict[str, list[str]], kind: str, index: int) -> None:
    """Start the server as MultiWorkerMirroredStrategy does, minus heartbeats, which need a port."""
    runtime = context.context()
    runtime.configure_collective_ops(
        collective_leader=f"/job:{'chief' if 'chief' in cluster else 'worker'}/replica:0/task:0",
        device_filters=(f"/job:{kind}/task:{index}",),
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(cluster).as_cluster_def(),
        default_session_config=runtime.config,
        job_name=kind,
        task_index=index,
        protocol="grpc",
    )
    runtime.enable_collective_ops(server)
    runtime.ensure_initialized()


def all_sum(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    """Sum a tensor over the ranks. All must run their collectives one by one, in one order."""
    with tf.device(device):
        arguments = _arguments(value, device, gathers=False)
        return tf.raw_ops.CollectiveReduceV2(**arguments, merge_op="Add", final_op="Id")


def all_gather(value: tf.Tensor, name: str, device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.raw_ops.CollectiveGatherV2(**_arguments(value, device, gathers=True))


def _arguments(value: tf.Tensor, device: str, gathers: bool) -> dict[str, Any]:
    if _unopened:  # ranks that come first wait for the leader's port
        _unopened.pop().open()
    # TensorFlow ties an instance key to one kind and shape of collective, so derive it from those.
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
