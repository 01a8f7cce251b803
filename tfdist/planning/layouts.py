"""The rules by which a model's variables are laid out over devices. Plans use them too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tfdist.planning.dataflow import WeightSegment

# To balance the work, a stage may hold this multiple of the least possible peak memory.
_MEMORY_SLACK = 1.05
_WORTH_PADDING_VALUES = 4096
# The weight, its gradient, and Adam's two moments.
_COPIES_OF_A_TRAINED_WEIGHT = 4
_TILE_ROWS, _TILE_COLUMNS = 8, 128


class Array(NamedTuple):
    shape: tuple[int, ...]
    bytes: int
    trains: bool = False
    # For a variable of the optimizer, the position of its weight.
    follows: int | None = None


def shard_axis(shape: Sequence[int], count: int) -> int | None:
    """Return the axis along which to shard an array over `count` devices.

    That is the longest axis that divides evenly, or else the longest, which gets padded. Return
    None for an array too small to be worth padding: each device holds all of it.
    """
    axes = [axis for axis, size in enumerate(shape) if size and size % count == 0]
    if not axes and math.prod(shape) >= _WORTH_PADDING_VALUES:
        axes = list(range(len(shape)))
    return max(axes, key=lambda axis: shape[axis], default=None)


def shard_shape(shape: Sequence[int], count: int) -> tuple[int, ...]:
    """Return the shape of one device's shard."""
    split = shard_axis(shape, count)
    return tuple(-(-size // count) if axis == split else size for axis, size in enumerate(shape))


def tiled_bytes(shape: Sequence[int], itemsize: int) -> int:
    """Return the most bytes an array takes on a TPU, which pads its last two axes to tiles."""
    tile_rows = _TILE_ROWS * max(1, 4 // itemsize)  # narrow values share a 32-bit word
    if len(shape) < 2:
        return _rounded_up(math.prod(shape), tile_rows * _TILE_COLUMNS) * itemsize
    *leading, rows, columns = shape
    tiled = _rounded_up(rows, tile_rows) * _rounded_up(columns, _TILE_COLUMNS)
    return math.prod(leading) * tiled * itemsize


def stages(weights: Sequence[Array], uses: Sequence[WeightSegment], count: int) -> list[int]:
    """Return each weight's pipeline stage, in the order of first use or else in the model's.

    A bias stays with its kernel.
    """
    work = {use.weight: use.flops for use in uses}
    order = [*work, *(index for index in range(len(weights)) if index not in work)]
    groups: list[list[int]] = []
    for index in order:
        if len(weights[index].shape) > 1 or not groups:
            groups.append([])
        groups[-1].append(index)
    held = [
        weight.bytes * (_COPIES_OF_A_TRAINED_WEIGHT if weight.trains else 1) for weight in weights
    ]
    sizes = [sum(held[index] for index in group) for group in groups]
    costs = [sum(work.get(index, 0) for index in group) for group in groups] if uses else sizes
    numbers = cut(sizes, costs, count) if groups else []
    found = {index: stage for group, stage in zip(groups, numbers, strict=True) for index in group}
    return [found[index] for index in range(len(weights))]


def cut(sizes: Sequence[int], work: Sequence[float], count: int) -> list[int]:
    """Return a stage for each item of a chain, balancing memory first and then work.

    No stage is empty, so there are fewer than `count` if there are fewer items.
    """
    count = min(count, len(sizes))
    held, done = ([0, *itertools.accumulate(each)] for each in (sizes, work))
    fullest, _ = _best_cut(held, held, count, float("inf"))
    _, ends = _best_cut(done, held, count, fullest * _MEMORY_SLACK)
    starts = [0, *ends]
    return [stage for stage, end in enumerate(ends) for _ in range(starts[stage], end)]


def _best_cut(
    cost: Sequence[float], held: Sequence[float], count: int, room: float
) -> tuple[float, list[int]]:
    """Return the least possible cost of the costliest stage, and where the stages end.

    `cost` and `held` are running sums, and no stage may hold more than `room`.
    """
    best: dict[int, tuple[float, list[int]]] = {0: (0, [])}
    for _ in range(count):
        earlier, best = best, {}
        for end in range(1, len(cost)):
            options = (
                (max(dearest, cost[end] - cost[start]), start)
                for start, (dearest, _) in earlier.items()
                if start < end and held[end] - held[start] <= room
            )
            if choice := min(options, default=None):
                best[end] = choice[0], [*earlier[choice[1]][1], end]
    return best[len(cost) - 1]


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
