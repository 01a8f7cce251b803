"""In-memory data: NumPy arrays, tensors, pandas frames and series."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.data.convert import take_rows, to_arrays
from tfdist.data.source import DEFAULT_BATCH_SIZE, ReadOptions, Source, check_rows
from tfdist.errors import InputError

# Returns an array's bytes on a device, given its shape and item size.
ArrayBytes = Callable[[Sequence[int], int], int]


def dense_bytes(shape: Sequence[int], itemsize: int) -> int:
    return math.prod(shape) * itemsize


def read_arrays(data: Batch, prefix: str) -> Batch:
    table = to_arrays(data, prefix=prefix, warn_non_finite=True)
    check_rows(table, prefix)
    return table


def split_arrays(table: Batch, fraction: float, may_be_empty: bool) -> tuple[Batch, Batch]:
    """Hold out the last rows, as Keras's `validation_split` does."""
    kept = math.floor(table.rows * (1.0 - fraction))
    if kept in (0, table.rows) and not may_be_empty:
        raise InputError(
            f"validation_split={fraction} of {table.rows} rows leaves none for "
            f"{'validation' if kept else 'training'}. Pass more rows or another fraction."
        )

    def rows(start: int, stop: int) -> Batch:
        # A slice of a NumPy array is a view, so a large table is not copied.
        return table.map(
            lambda array: (
                array[start:stop]
                if isinstance(array, np.ndarray)
                else take_rows(array, np.arange(start, stop))
            )
        )

    return rows(0, kept), rows(kept, table.rows)


class ArraySource(Source):
    depends_on = "epoch"

    def __init__(
        self,
        table: Batch,
        reading: ReadOptions,
        given: Batch | None = None,
        from_split: bool = False,
    ) -> None:
        """Batch the rows of `table`.

        `given` is the user's data that the table was converted from. `from_split` marks either part
        of a `validation_split`.
        """
        self.table = reading.prepare(table)
        # The table, or the copies that stand in for arrays that a callback may change.
        self._current = self.table
        self._reading, self._given, self._from_split = reading, given, from_split
        self.rows = table.rows
        default = math.ceil(self.rows / reading.steps) if reading.steps else DEFAULT_BATCH_SIZE
        self.batch_size = min(reading.batch_size or default, self.rows)
        self.batches = math.ceil(self.rows / self.batch_size)
        self.even = self.rows % self.batch_size == 0
        self.example = self.take(np.arange(self.batch_size))

    def order(self, epoch: int) -> np.ndarray:
        random = self._reading.random(epoch)
        if self._reading.shuffle == "batch":  # as in Keras: rows move within their batch only
            return np.lexsort((random.random(self.rows), np.arange(self.rows) // self.batch_size))
        return random.permutation(self.rows) if self._reading.shuffle else np.arange(self.rows)

    def take(self, rows: np.ndarray) -> Batch:
        return self._current.map(lambda array: _to_floatx(take_rows(array, rows)))

    def read(self, epoch: int, position: int = 0) -> Iterator[Batch]:
        order = self.order(epoch)
        for start in range(position * self.batch_size, self.rows, self.batch_size):
            yield self.take(order[start : start + self.batch_size])

    def cast_table(self) -> Batch:
        return self._current.map(_to_floatx)

    def freeze(self) -> None:
        """Switch to reading a copy of the arrays, as Keras does on TensorFlow."""
        self._current = self.table.map(_copied)

    def reread(self) -> None:
        """Recast the arrays, as Keras does each pass on JAX. Uncast arrays are read in place."""
        if self._from_split:  # Keras casts the parts of a split only once
            self._current = self.cast_table()
            return
        table = self.table
        if self._given and any(hasattr(leaf, "iloc") for leaf in keras.tree.flatten(self._given)):
            table = self._reading.prepare(to_arrays(self._given, prefix=self._reading.prefix))
        self._current = table.map(_to_floatx)

    def fits_in(self, limit: int, array_bytes: ArrayBytes = dense_bytes) -> bool:
        """Return whether the table is dense and, once cast, takes at most `limit` bytes."""
        arrays = self.example.arrays()
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return False
        return sum(array_bytes((self.rows, *a.shape[1:]), a.itemsize) for a in arrays) <= limit


def _copied(array: np.ndarray) -> np.ndarray:
    cast = _to_floatx(array)
    return cast.copy() if cast is array else cast


def _to_floatx(array: Any) -> Any:
    """Cast floats to `floatx` as Keras does, but late: a streamed table is never copied whole."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array
