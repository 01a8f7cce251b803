"""Replicas that are the processes of a job. Each traces a graph of its own, with its own shapes.

Their only exchange is a sum. To gather, each writes into its own stretch of a buffer of zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfdist.engines.tf.replica_protocol import Part, Result
from tfdist.model.forward import Forward

# Integers travel in pieces of 16 bits, which float32 holds exactly.
_PIECE_BITS = 16


@functools.cache
def exchanges_begun() -> tf.Variable:
    """Of ranks that are all inside a step, the one with the lowest count holds the others up."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0, trainable=False, dtype=tf.int64)


@dataclass(kw_only=True)
class RankReplicas:
    """For one trace of a step."""

    rank: int
    # Every rank's rows, as Python ints or as tensors, and their total if the trace may know it.
    sizes: list[Any]
    rows: int | None
    own_x: Any
    lengths_vary: bool
    # Whether outputs that have to be padded get a mask.
    mask_padding: bool
    float16_gradients: bool
    # Of a flat tensor, and a name that is the same on all ranks.
    all_sum: Callable[[tf.Tensor, str], tf.Tensor]
    count: int = field(init=False)
    _sums: list[tf.Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.count = len(self.sizes)

    def split(self, x: Any) -> tuple[list[Part], list[Any]]:
        return [Part(self.rank, self.own_x, counts=self.sizes[self.rank] > 0)], self.sizes

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        return [function(0)]

    def collect(self, local: Sequence[Result]) -> list[Result]:
        leaves = keras.tree.flatten(local[0])
        return self._gathered(local[0], leaves, self._measured(leaves))

    def collect_passes(self, local: Sequence[Forward]) -> list[Forward]:
        own = local[0]
        if self.lengths_vary and self.mask_padding:
            outputs = keras.tree.flatten(own.outputs)
            own = own._replace(masks=list(map(_mask_for_padding, outputs, own.masks)))
        size, rest = self.sizes[self.rank], _present(own[3:])
        by_row = [leaf if _surely(size > 0) else leaf[:size] for leaf in _present(own[:3])]
        if self.lengths_vary:
            shapes = self._measured(by_row)
        else:
            shapes = [[[rows, *_shape(leaf)[1:]] for rows in self.sizes] for leaf in by_row]
        shapes += [[_shape(leaf)] * self.count for leaf in rest]
        return self._gathered(own, by_row + rest, shapes)

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        row_shape = parts[self.rank].shape[1:]
        if self.lengths_vary and not row_shape.is_fully_defined():
            shapes = tf.stack([tf.shape(part)[1:] for part in parts])
            lacking = tf.unstack(tf.reduce_max(shapes, axis=0) - shapes, self.count)
            parts = [
                tf.pad(part, tf.pad(after[:, None], [[1, 0], [1, 0]]))
                for part, after in zip(parts, lacking, strict=True)
            ]
        joined = tf.concat(list(parts), axis=0)
        joined.set_shape([self.rows, *row_shape])
        return joined

    def sum(self, function: Callable[[int], tf.Tensor], device: str | None) -> tf.Tensor:
        value = function(0)
        wire = tf.float16 if self.float16_gradients else _wide([value])
        return tf.cast(self.exact_sum(tf.cast(value, wire)), value.dtype)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def summed(slots: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return self.exact_sum(slots), self.exact_sum

        counted = tf.cast(value, _wide([value])) * tf.cast(
            self.sizes[self.rank] > 0, _wide([value])
        )
        slots = [[self.rank, self.count - 1 - self.rank]] + [[0, 0]] * value.shape.rank
        return tf.cast(summed(tf.pad(counted[None], slots)), value.dtype)

    def keep(self, sums: Sequence[Any]) -> None:
        """TensorFlow drops a Horovod sum that nothing reads, and other ranks then wait for ever."""
        firsts = [tf.reshape(getattr(s, "values", s), [-1])[:1] for s in sums if s is not None]
        flags = [tf.math.count_nonzero(first) for first in firsts]
        if flags:
            exchanges_begun().assign_add(tf.minimum(tf.add_n(flags), 0))

    def _measured(self, leaves: list[Any]) -> list[list[Any]]:
        """Each leaf's shape on each rank, at the price of an exchange."""
        own = tf.concat([tf.shape(leaf, tf.int64) for leaf in leaves], axis=0)
        slots = tf.pad(own[None], [[self.rank, self.count - 1 - self.rank], [0, 0]])
        table = tf.cast(self.exact_sum(slots), tf.int32)
        columns = tf.split(table, [leaf.shape.rank for leaf in leaves], axis=1)
        return [
            [
                [sizes[axis] if axis == 0 or size is None else size for axis, size in each_axis]
                for sizes in tf.unstack(column, self.count)
                for each_axis in [enumerate(leaf.shape)]
            ]
            for leaf, column in zip(leaves, columns, strict=True)
        ]

    def _gathered(self, nest: Any, leaves: list[Any], shapes: list[list[Any]]) -> list[Any]:
        """Every rank's nest, in one exchange. This rank's has its own tensors, for the gradient."""
        wire = _wide(leaves)
        lengths = [
            [
                _product(each[rank]) * _pieces(leaf)
                for leaf, each in zip(leaves, shapes, strict=True)
            ]
            for rank in range(self.count)
        ]
        before, after = (
            sum(map(sum, others)) for others in (lengths[: self.rank], lengths[self.rank + 1 :])
        )
        own = tf.concat([_encode(leaf, wire) for leaf in leaves], axis=0)
        buffer = self.exact_sum(tf.pad(own, [[before, after]]))
        pieces = iter(tf.split(buffer, [length for each in lengths for length in each]))
        nests = []
        for rank in range(self.count):
            theirs = [
                _decode(next(pieces), leaf.dtype, each[rank])
                for leaf, each in zip(leaves, shapes, strict=True)
            ]
            given = iter(leaves if rank == self.rank else theirs)
            flat = [None if leaf is None else next(given) for leaf in keras.tree.flatten(nest)]
            nests.append(keras.tree.pack_sequence_as(nest, flat))
        return nests

    def exact_sum(self, value: tf.Tensor) -> tf.Tensor:
        # One after another, so that all ranks begin them in the same order.
        with tf.control_dependencies([value, *self._sums[-1:]]):
            begun = exchanges_begun().assign_add(1)
        # The size hangs on a variable, or one rank might fold a constant sum while it optimises.
        flat = tf.reshape(value, [tf.size(value, tf.int64) + tf.minimum(begun, 0)])
        self._sums.append(self.all_sum(flat, f"{len(self._sums)}_{value.dtype.name}"))
        total = tf.stop_gradient(tf.reshape(self._sums[-1], tf.shape(value)))
        total.set_shape(value.shape)
        return total


def _present(nest: Any) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(leaf) for leaf in keras.tree.flatten(nest) if leaf is not None]


def _surely(condition: Any) -> bool:
    return condition is True


def _shape(tensor: tf.Tensor) -> list[Any]:
    return [
        tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)
    ]


def _product(sizes: list[Any]) -> Any:
    return functools.reduce(lambda product, size: product * size, sizes, 1)


def _mask_for_padding(output: Any, mask: Any) -> Any:
    if output is None or mask is not None or None not in output.shape[1:-1]:
        return mask
    return tf.ones(_shape(output)[:-1], tf.bool)


def _wide(tensors: list[tf.Tensor]) -> tf.DType:
    return tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32


def _pieces(tensor: tf.Tensor) -> int:
    return max(1, tensor.dtype.size * 8 // _PIECE_BITS) if tensor.dtype.is_integer else 1


def _encode(tensor: tf.Tensor, wire: tf.DType) -> tf.Tensor:
    flat = tf.reshape(tensor, [-1])
    if _pieces(tensor) > 1:
        flat = tf.reshape(tf.bitcast(flat, tf.int16), [-1])
    return tf.cast(flat, wire)


def _decode(flat: tf.Tensor, dtype: tf.DType, shape: list[Any]) -> tf.Tensor:
    if dtype.is_integer and dtype.size * 8 > _PIECE_BITS:
        pieces = tf.reshape(tf.cast(flat, tf.int16), [-1, dtype.size * 8 // _PIECE_BITS])
        flat = tf.bitcast(pieces, dtype)
    return tf.reshape(tf.cast(flat, dtype), shape)
