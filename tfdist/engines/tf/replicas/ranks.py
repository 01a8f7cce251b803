"""Replicas that are the processes of a job, joined by Horovod or by TensorFlow's collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.cluster import horovod, tf_workers
from tfdist.engines.exchange import time_exchange
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.launching import Launch
from tfdist.hardware.launcher import current_job
from tfdist.planning.plan import Topology

_COLLECTIVES = {"horovod": horovod, "multi_worker": tf_workers}


@functools.cache
def exchanges_begun() -> tf.Variable:
    """Return this rank's count of exchanges begun. The lowest count shows who is holding up."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0, trainable=False, dtype=tf.int64)


class RankReplicas:
    apart = True

    def __init__(self, topology: Topology, name: str, float16: bool) -> None:
        self.count, self._device, self._name = topology.ranks, topology.devices[0], name
        self._collectives = _COLLECTIVES[topology.strategy]
        self._float16 = float16
        self.copies = Copies([self._device])

    def launch(self, launch: Launch) -> Sequence[tf.Tensor]:
        rank, link = current_job().rank, _Link(self._collectives, self._name, self._device)
        known = launch.data(rank) | launch.captures(lambda variable: self.copies.at(variable, 0))
        return launch.program.build([(launch.position(rank), self._device, known)], link)

    def exchange_seconds(self, values: int) -> float:
        def make_sum(size: int) -> Callable[[], Any]:
            buffer, name = (
                tf.zeros([size], tf.float16 if self._float16 else tf.float32),
                f"timed_{size}",
            )
            total = trace(lambda: self._collectives.all_sum(buffer, name, self._device)[0], [])
            return lambda: total().numpy()

        return time_exchange((self._collectives.__name__, self._float16), values, make_sum)


class _Link:
    """The exchanges of one trace of a step."""

    def __init__(self, collectives: Any, name: str, device: str) -> None:
        self._collectives, self._name, self._device = collectives, name, device
        self._results: list[tf.Tensor] = []

    def sum(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._in_turn(self._collectives.all_sum, buffers[0], times=1)

    def concat(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._in_turn(self._collectives.all_gather, buffers[0], current_job().size)

    def _in_turn(self, collective: Any, buffer: tf.Tensor, times: int) -> list[tf.Tensor]:
        # One after another, so that all ranks begin them in the same order.
        with tf.control_dependencies([buffer, *self._results[-1:]]):
            begun = exchanges_begun().assign_add(1)
        # Grappler takes Horovod's ops for pure. On a rank with no rows it would fold one whose
        # input is a constant, and prune one whose result is unused, while the other ranks wait.
        # So the input comes from the counter, and the result goes into it, adding nothing.
        name = f"tfdist_{self._name}_{len(self._results)}_{buffer.dtype.name}"
        zero = tf.minimum(begun, 0)
        result = collective(_opaque(buffer, zero), name, self._device)
        exchanges_begun().assign_add(tf.minimum(tf.size(_opaque(result, zero), tf.int64), 0))
        result.set_shape([buffer.shape[0] and buffer.shape[0] * times])
        self._results.append(result)
        return [result]


def _opaque(buffer: tf.Tensor, zero: tf.Tensor) -> tf.Tensor:
    """Return the buffer, uncopied, with a size and values that are known only when it runs."""
    return tf.slice(buffer, [zero], [-1])
