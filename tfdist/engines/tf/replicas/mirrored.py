"""Replicas on the devices of one process. They lie in one graph, and exchange along its edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tfdist.engines.exchange import time_exchange
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.launching import Launch

# Below this, the many small transfers of a sum in parts cost more than they save.
_WORTH_DIVIDING_VALUES = 1 << 14


class MirroredReplicas:
    apart = False

    def __init__(self, devices: Sequence[str], copies_variables: bool) -> None:
        self._devices, self.count = tuple(devices), len(devices)
        self.copies = Copies(devices) if copies_variables else None

    def launch(self, launch: Launch) -> Sequence[tf.Tensor]:
        replicas = []
        for replica, device in enumerate(self._devices):
            stand_in = partial(self.copies.at, place=replica) if self.copies else lambda v: v
            known = launch.data(replica) | launch.captures(stand_in)
            replicas.append((launch.position(replica), device, known))
        return launch.program.build(replicas, self, launch.before_updates)

    def sum(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """All-reduce the buffers. For large ones, each device sums one part and shares it."""
        size = buffers[0].shape[0] or 0
        if self.count == 2 or size < _WORTH_DIVIDING_VALUES:
            return self._on_each(lambda _: tf.add_n(buffers))
        sizes = [(size + part) // self.count for part in range(self.count)]
        parts = self._on_each(lambda own: tf.split(buffers[own], sizes))
        return self.concat(self._on_each(lambda own: tf.add_n([each[own] for each in parts])))

    def concat(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self._on_each(lambda _: tf.concat(buffers, axis=0))

    def exchange_seconds(self, values: int) -> float:
        def make_sum(size: int) -> Callable[[], Any]:
            def total(*buffers: tf.Tensor) -> list[tf.Tensor]:
                sums = self.sum(self._on_each(lambda own: -buffers[own]))
                return self._on_each(lambda own: sums[own][0])

            buffers = self._on_each(lambda _: tf.zeros([size]))
            timed = trace(total, [tf.TensorSpec([size])] * self.count)
            return lambda: [each.numpy() for each in timed(*buffers)]

        return time_exchange(self._devices, values, make_sum) if self.count > 1 else 0.0

    def _on_each(self, build: Callable[[int], Any]) -> list[Any]:
        results = []
        for replica, device in enumerate(self._devices):
            with tf.device(device):
                results.append(build(replica))
        return results
