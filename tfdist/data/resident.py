"""Tables that stay on a device: their padded sizes, and sharing them between runs."""

from __future__ import annotations

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tfdist.data.batch import Batch

_sizes: deque[int] = deque(maxlen=64)


def padded_rows(rows: int) -> int:
    """Round `rows` up to a count that tables of similar size share.

    XLA compiles a loop anew for each shape of its table. The padding is never read.
    """
    spare = rows // 32 + 8
    fitting = [size for size in _sizes if rows <= size <= rows + 2 * spare]
    if not fitting:
        _sizes.append(rows + spare)
    return min(fitting, default=rows + spare)


def pad(array: np.ndarray, rows: int) -> np.ndarray:
    """Lengthen an array to `rows` rows, by repeating its last one."""
    if len(array) == rows:
        return array
    if not len(array):
        return np.zeros((rows, *array.shape[1:]), array.dtype)
    return np.concatenate([array, np.repeat(array[-1:], rows - len(array), axis=0)])


class SharedTables:
    """A cache that keeps one copy of an array on each device, however many runs train on it."""

    def __init__(self) -> None:
        self._placed: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def place(self, devices: Hashable, place: Callable[[Any], Any], table: Batch) -> Batch:
        def shared(array: np.ndarray) -> Any:
            if array.dtype.hasobject:
                return place(array)
            digest = hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()
            key = devices, array.shape, array.dtype, digest
            if (placed := self._placed.get(key)) is None:
                placed = self._placed[key] = place(array)
            return placed

        return table.map(shared)
