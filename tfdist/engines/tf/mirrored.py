"""Replicas on the devices of one process, all in one graph, run by a MirroredStrategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.data.shares import part_sizes
from tfdist.engines.tf.programs import trace
from tfdist.engines.tf.replica_protocol import Part, Result
from tfdist.engines.tf.scopes import losses_undivided


@functools.cache
def mirrored_strategy(devices: tuple[str, ...]) -> tf.distribute.MirroredStrategy:
    # Only the device that holds the optimizer needs the summed gradient.
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def round_trip(devices: tuple[str, ...], size: int) -> Callable[[], Any]:
    """Sends a buffer to each device and sums what comes back, as a step does with the weights."""

    def send_and_sum(buffer: tf.Tensor) -> tf.Tensor:
        parts = []
        for factor, device in enumerate(devices, 2):  # unlike, or TensorFlow would merge them
            with tf.device(device):
                parts.append(buffer * factor)
        with tf.device(devices[0]):
            return tf.add_n(parts)[0]

    with tf.device(devices[0]):
        buffer = tf.zeros([size])
    total = trace(send_and_sum, [tf.TensorSpec([size])])
    return lambda: total(buffer).numpy()


class MirroredReplicas:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.count: int = strategy.num_replicas_in_sync

    def split(self, x: Any) -> tuple[list[Part], list[Any]]:
        """Sizes at most one apart; Python ints if the batch's size is known."""
        arrays = Batch(x).arrays()
        rows = arrays[0].shape[0] or tf.shape(arrays[0])[0]
        sizes = part_sizes(rows, self.count)
        pieces = zip(*(tf.split(array, sizes) for array in arrays), strict=True)
        return [Part(i, Batch(x).holding(piece).x) for i, piece in enumerate(pieces)], sizes

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        results: dict[int, Result] = {}

        def keep() -> None:  # returning them would rebuild nests and drop tensors' attributes
            results[_replica()] = function(_replica())

        with losses_undivided():
            self._strategy.run(keep)
        return [results[replica] for replica in range(self.count)]

    def collect(self, local: Sequence[Result]) -> list[Result]:
        return list(local)

    collect_passes = collect

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(list(parts), axis=0)

    def sum(self, function: Callable[[int], tf.Tensor], device: str | None) -> tf.Tensor:
        parts = self._strategy.run(lambda: function(_replica()))
        with tf.device(device):
            return self._strategy.reduce("SUM", parts, axis=None)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        """Plain edges of the graph, so differentiable."""
        values = tf.distribute.get_replica_context().merge_call(
            lambda strategy, values: strategy.experimental_local_results(values), args=(value,)
        )
        return tf.stack(values)


class OneReplica:
    """All rows of the batch, as on one device or in a pipeline."""

    count = 1

    def split(self, x: Any) -> tuple[list[Part], list[Any]]:
        first = Batch(x).arrays()[0]
        return [Part(0, x)], [first.shape[0] or tf.shape(first)[0]]

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        return [function(0)]

    def collect(self, local: Sequence[Result]) -> list[Result]:
        return list(local)

    collect_passes = collect

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return parts[0]

    def sum(self, function: Callable[[int], tf.Tensor], device: str | None) -> tf.Tensor:
        return function(0)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        return value[None]


def _replica() -> int:
    return int(tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group))
