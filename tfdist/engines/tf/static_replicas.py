"""Replicas that all run one program of static shapes, as a TPU's cores do.

Their only exchange is a sum. A batch that does not divide evenly is padded at its end with rows
from its start, which are cut off again before the loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfdist.engines.tf.programs import hide_rows
from tfdist.engines.tf.replica_protocol import Part, Result


def even_parts(array: tf.Tensor, count: int) -> list[tf.Tensor]:
    rows = array.shape[0]
    if rows % count:
        array = tf.gather(array, tf.range(rows + -rows % count) % rows)
    return tf.split(array, count)


@dataclass(kw_only=True)
class StaticReplicas:
    count: int
    replica: tf.Tensor
    # This replica's share of `even_parts`, of a batch with so many rows.
    x: Any
    rows: int
    # Whether the loss must not know the row count while it is traced; see `Signatures`.
    open_rows: bool
    # Of float32 or int32.
    all_sum: Callable[[tf.Tensor], tf.Tensor]

    def split(self, x: Any) -> tuple[list[Part], list[Any]]:
        each = -(-self.rows // self.count)
        sizes = [min(each, max(0, self.rows - replica * each)) for replica in range(self.count)]
        real = self.replica * each + tf.range(each) < self.rows
        return [Part(self.replica, self.x, real if self.rows % self.count else None)], sizes

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        return [function(0)]

    def collect(self, local: Sequence[Result]) -> list[Result]:
        def gather(value: Any) -> list[Any]:
            if value is None:
                return [None] * self.count
            others = tf.stop_gradient(self._exact_sum(self._in_own_slot(value)))
            return tf.unstack(self._in_own_slot(value, others), self.count)

        columns = [gather(value) for value in keras.tree.flatten(local[0])]
        rows = [[column[replica] for column in columns] for replica in range(self.count)]
        return [keras.tree.pack_sequence_as(local[0], row) for row in rows]

    collect_passes = collect

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        joined = tf.concat(list(parts), axis=0)[: self.rows]
        return hide_rows(joined) if self.open_rows else joined

    def sum(self, function: Callable[[int], tf.Tensor], device: str | None) -> tf.Tensor:
        return self._exact_sum(function(0))

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def summed(slots: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return self._exact_sum(slots), self._exact_sum

        return summed(self._in_own_slot(value))

    def _in_own_slot(self, value: Any, others: tf.Tensor | None = None) -> tf.Tensor:
        value = tf.convert_to_tensor(value)
        own = tf.reshape(tf.range(self.count) == self.replica, [-1] + [1] * value.shape.rank)
        return tf.where(own, value[None], tf.zeros([], value.dtype) if others is None else others)

    def _exact_sum(self, value: tf.Tensor) -> tf.Tensor:
        """In the dtypes that a TPU can exchange, none of which loses anything."""
        if value.dtype.is_floating:
            wide = tf.float64 if value.dtype == tf.float64 else tf.float32
            return tf.cast(self.all_sum(tf.cast(value, wide)), value.dtype)
        if value.dtype.size < 8:
            return tf.cast(self.all_sum(tf.cast(value, tf.int32)), value.dtype)
        halves = tf.stack([value // 2**31, value % 2**31])
        high, low = tf.unstack(tf.cast(self.all_sum(tf.cast(halves, tf.int32)), value.dtype))
        return high * 2**31 + low
