"""Which rows a replica works on, and cutting tensors to them.

All windows have one width, so that every replica runs the same program on the same shapes. Where
the rows do not divide, the last windows are moved back, and sums skip the rows that they repeat:

    rows       0 1 2 3 4 5 6
    replica 0  0 1 2
    replica 1        3 4 5
    replica 2          . . 6

Each number here is a Python int, or an int32 tensor if it is known only when the step runs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.model.rows.layouts import Rows
from tfdist.model.rows.sizes import Size


@dataclass(frozen=True)
class ReplicaPosition:
    """One micro-batch of one replica."""

    replica: Any
    replicas: int
    # Of the global batch.
    rows: Any
    micro_batch: Any = 0
    micro_batches: Any = 1

    @property
    def is_first(self) -> Any:
        return self.replica + self.micro_batch == 0

    def size(self, size: Size) -> Any:
        """Evaluate a size that depends on nothing but the row count."""
        return size.factor * self.rows ** len(size.symbols) if size.symbols else size.factor

    def window(self, count: Size) -> Window:
        return Window(self, self.size(count))

    def whole_replica(self) -> ReplicaPosition:
        return replace(self, micro_batch=0, micro_batches=1)


@dataclass(frozen=True)
class Window:
    position: ReplicaPosition
    rows: Any

    @cached_property
    def replica_width(self) -> Any:
        return ceiling(self.rows, self.position.replicas)

    @cached_property
    def width(self) -> Any:
        return ceiling(self.replica_width, self.position.micro_batches)

    @property
    def is_even(self) -> bool:
        """Whether it is certain that no window repeats a row."""
        at = self.position
        static = _static(self.rows, at.micro_batches)
        return static and self.rows % (at.replicas * at.micro_batches) == 0

    @property
    def start(self) -> Any:
        at = self.position
        return self._replica_start(at.replica) + self._offset(at.micro_batch)

    @property
    def repeated(self) -> Any:
        """The number of this window's first rows that an earlier window also has."""
        at = self.position
        own = at.replica * self.replica_width - self._replica_start(at.replica)
        return _larger(own, at.micro_batch * self.width) - self._offset(at.micro_batch)

    def take(self, whole: tf.Tensor, layout: Rows) -> tf.Tensor:
        return _take(whole, layout, self.rows, self.start, self.width)

    def take_from_replica(self, own: tf.Tensor, layout: Rows) -> tf.Tensor:
        offset = self._offset(self.position.micro_batch)
        return _take(own, layout, self.replica_width, offset, self.width)

    def without_repeats(self, part: tf.Tensor, layout: Rows) -> tf.Tensor:
        """Put zeros in the rows that an earlier window has."""
        if self.is_even or _is(self.repeated, 0):
            return part
        size = length(part, layout.axis)
        span = size // layout.outer
        own = _range(size, self.repeated, self.width) % _larger(span, 1) >= self.repeated * (
            span // self.width
        )
        shape = [size] + [1] * (part.shape.rank - layout.axis - 1)
        return tf.where(tf.reshape(own, shape), part, tf.zeros([], part.dtype))

    def assemble(self, parts: tf.Tensor, layout: Rows) -> tf.Tensor:
        """Join every window's part, stacked on a first axis, into the whole tensor."""
        axis, outer, rank = layout.axis, layout.outer, parts.shape.rank
        sizes = [length(parts, each) for each in range(rank)]
        if axis:
            parts = tf.transpose(parts, [*range(1, axis + 1), 0, *range(axis + 1, rank)])
        size = sizes[axis + 1]
        joined = tf.reshape(parts, [*sizes[1 : axis + 1], sizes[0] * size, *sizes[axis + 2 :]])
        if self.is_even and outer == 1:
            return joined
        turns = self.position.micro_batches
        row = _range(self.rows, turns)
        replica = row // self.replica_width
        row -= self._replica_start(replica)
        micro_batch = row // self.width
        row -= self._offset(micro_batch)
        window = replica * turns + micro_batch
        places = (window * outer + _range(outer, self.rows, turns)[:, None]) * self.width + row
        return tf.gather(joined, _elements(places, size // (outer * self.width)), axis=axis)

    def local_shape(self, shape: tf.Tensor, entry: int) -> tf.Tensor:
        return _scaled(shape, entry, self.width, self.rows)

    def global_shape(self, shape: tf.Tensor, entry: int) -> tf.Tensor:
        return _scaled(shape, entry, self.rows, self.width)

    def _replica_start(self, replica: Any) -> Any:
        return _smaller(replica * self.replica_width, self.rows - self.replica_width)

    def _offset(self, micro_batch: Any) -> Any:
        if _is(micro_batch, 0):
            return 0
        return _smaller(micro_batch * self.width, self.replica_width - self.width)


def ceiling(dividend: Any, divisor: Any) -> Any:
    return dividend if _is(divisor, 1) else (dividend + (divisor - 1)) // divisor


def length(tensor: tf.Tensor, axis: int) -> Any:
    known = None if tensor.shape.rank is None else tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def _take(tensor: tf.Tensor, layout: Rows, rows: Any, start: Any, width: Any) -> tf.Tensor:
    if _is(rows, width):
        return tensor
    each = length(tensor, layout.axis) // (layout.outer * rows)
    if layout.outer == 1 and isinstance(start, int):
        return tensor[(*[slice(None)] * layout.axis, slice(start * each, (start + width) * each))]
    # XLA would compile a slice anew for each start.
    blocks = _range(layout.outer, rows, start, width)
    places = blocks[:, None] * rows + (start + _range(width, rows, start))
    return tf.gather(tensor, _elements(places, each), axis=layout.axis)


def _range(count: Any, *combined_with: Any) -> Any:
    """Return a range, in NumPy if every operand is static, which spares the graph small ops."""
    return np.arange(count, dtype=np.int32) if _static(count, *combined_with) else tf.range(count)


def _elements(rows: Any, each: Any) -> tf.Tensor:
    rows = tf.reshape(rows, [-1])
    if _is(each, 1):
        return rows
    return tf.reshape(rows[:, None] * each + tf.range(each), [-1])


def _scaled(shape: tf.Tensor, entry: int, times: Any, over: Any) -> tf.Tensor:
    """Scale one entry of a shape, unless that is -1 or the shape is a lone -1."""
    known = tf.get_static_value(shape) if _static(times, over) else None
    if known is not None:
        sizes = known.copy()
        if sizes.ndim and sizes[entry] > 0:
            sizes[entry] = sizes[entry] // over * times
        return tf.constant(sizes)
    chosen = tf.reshape(tf.range(tf.size(shape)) == entry, tf.shape(shape)) & (shape > 0)
    return tf.where(
        chosen, shape // tf.cast(over, shape.dtype) * tf.cast(times, shape.dtype), shape
    )


def _static(*numbers: Any) -> bool:
    return all(isinstance(number, int) for number in numbers)


def _is(number: Any, constant: Any) -> bool:
    """Return whether two numbers are equal, and known to be before the step runs."""
    return _static(number, constant) and number == constant


def _smaller(a: Any, b: Any) -> Any:
    if tf.is_tensor(a) or tf.is_tensor(b):
        return tf.minimum(a, b)
    return min(a, b) if _static(a, b) else np.minimum(a, b)


def _larger(a: Any, b: Any) -> Any:
    return max(a, b) if _static(a, b) else tf.maximum(a, b)
