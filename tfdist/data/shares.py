"""Cutting a global batch into the ranks' parts, and putting parts of any length together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch, Wants

# The shape of each input in each rank's part.
Shapes = Sequence[Sequence[tuple[int, ...]]]


def part_sizes(rows: int, ranks: int) -> list[int]:
    """Split `rows` among the ranks into sizes at most one apart, the larger first."""
    return [(rows + ranks - 1 - rank) // ranks for rank in range(ranks)]


def inputs_of(batch: Batch) -> list[Any]:
    return Batch(batch.x).arrays()


def takes_share(wants: Wants, shapes: Shapes) -> bool:
    return wants == "even share" and all(each == shapes[0] for each in shapes)


def join_parts(parts: Sequence[Any]) -> Any:
    """Concatenate nests of arrays along axis 0, padding shorter rows with trailing zeros."""

    def join(*arrays: Any) -> Any:
        if arrays[0] is None:
            return None
        if all(array.shape[1:] == arrays[0].shape[1:] for array in arrays):
            return np.concatenate(arrays)
        longest = np.max([array.shape[1:] for array in arrays], axis=0)
        dtype = np.result_type(*arrays)
        joined = np.zeros((sum(map(len, arrays)), *longest), dtype)
        if dtype.kind == "O":
            joined[:] = ""
        start = 0
        for array in arrays:
            joined[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
            start += len(array)
        return joined

    return keras.tree.map_structure(join, *parts)
