"""Starting `jax.distributed` across the ranks, and broadcasting over it."""

from __future__ import annotations

import signal
import threading
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge  # nothing public chooses Gloo's address
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from jax.extend.backend import register_backend_factory

from tfdist.cluster.addresses import port_of, with_port

# The preemption service swallows SIGTERM. JAX 0.7 cannot disable it, so we restore the handler too.
_PREEMPTION = "jax_enable_preemption_service"
_INDEX, _WAIT_MILLISECONDS = "tfdist/process_index/{}", 600_000
_indices: list[int] = []


def is_running() -> bool:
    return jax.distributed.is_initialized()


def can_start() -> bool:
    return is_running() or not xla_bridge.backends_are_initialized()


def start(addresses: list[str], rank: int, ip: str) -> None:
    """Connect to the coordinator at the first address. This rank listens on `ip` alone."""
    if not is_running():
        _initialize(addresses, rank, ip)
    # A TPU numbers its hosts by their places in the pod, whatever ranks they were given.
    _store().key_value_set(_INDEX.format(rank), str(jax.process_index()), allow_overwrite=True)
    _indices[:] = [
        int(_store().blocking_key_value_get(_INDEX.format(each), _WAIT_MILLISECONDS))
        for each in range(len(addresses))
    ]


def process_indices() -> list[int]:
    """Return each rank's JAX process index, in rank order."""
    return list(_indices or range(jax.process_count()))


def _store() -> Any:
    return distributed.global_state.client


def _initialize(addresses: list[str], rank: int, ip: str) -> None:
    if _PREEMPTION in jax.config.values:
        jax.config.update(_PREEMPTION, False)
    jax.config.update("jax_check_proxy_envs", False)  # the ranks bypass the proxy
    jax.distributed.initialize(
        coordinator_address=addresses[0],
        coordinator_bind_address=with_port(ip, port_of(addresses[0])),
        num_processes=len(addresses),
        process_id=rank,
        # Detection would ask a cloud's metadata server.
        cluster_detection_method="deactivate",
    )
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)

    def make_cpu_client() -> Any:  # by default Gloo listens on the host name's address
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(_store(), hostname=ip))

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        register_backend_factory("cpu", make_cpu_client, priority=0, fail_quietly=False)


def broadcast(data: bytes) -> bytes:
    numbers = np.frombuffer(data + bytes(-len(data) % 4), "int32")
    is_chief = jax.process_index() == process_indices()[0]
    shared = multihost_utils.broadcast_one_to_all(numbers, is_source=is_chief)
    return np.asarray(shared).tobytes()[: len(data)]
