"""Making a step fit the devices' memory: micro-batches first, then a split of the model."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tfdist.hardware.description import Hardware
from tfdist.planning.memory import Footprint, MemoryModel
from tfdist.planning.plan import POOLED, Memory, Topology
from tfdist.planning.reasons import Why
from tfdist.planning.strategy import strategy_obstacle, with_strategy

_MOST_ROWS = 2**24


class Sizing(NamedTuple):
    """A way to run a step. If nothing fits, this is the way that comes nearest."""

    memory_model: MemoryModel
    # None if the step fits without smaller micro-batches than the strategy's default.
    micro_batch_size: int | None
    memory: Memory
    fits: bool

    @property
    def topology(self) -> Topology:
        return self.memory_model.topology


def fit_to_memory(
    footprint: Footprint,
    topology: Topology,
    hardware: Hardware,
    batch_size: int,
    splits: Collection[str] = POOLED,
) -> Sizing:
    """Return the first layout and micro-batch size that fit in memory, or else the nearest miss.

    `splits` names the strategies that may split the model, the preferred one first.
    """
    misses = []
    for candidate in _candidates(topology, hardware, splits):
        sizing = _in_micro_batches(
            MemoryModel(footprint, candidate), batch_size, hardware.device_memory
        )
        if sizing.fits:
            return sizing
        misses.append(sizing)
    return min(misses, key=lambda miss: miss.memory.total)


def largest_batch(memory_model: MemoryModel, room: int) -> int:
    """Return the largest global batch that fits with the strategy's default micro-batches."""
    sizes = range(1, _MOST_ROWS + 1)
    return bisect.bisect_right(sizes, room, key=lambda rows: memory_model.memory(rows).total)


def _candidates(
    topology: Topology, hardware: Hardware, splits: Collection[str]
) -> Iterator[Topology]:
    yield topology
    if topology.replicas > 1 and topology.strategy not in POOLED:
        for strategy in (each for each in splits if not strategy_obstacle(hardware, each)):
            yield with_strategy(topology, hardware, strategy, Why.TOO_LARGE_FOR_ONE())


def _in_micro_batches(memory_model: MemoryModel, batch_size: int, room: int | None) -> Sizing:
    whole = memory_model.memory(batch_size)
    if room is None or whole.total <= room:
        return Sizing(memory_model, None, whole, True)
    rows = memory_model.rows_at_once(batch_size)
    rows_at_once = bisect.bisect_right(
        range(1, rows), room, key=lambda n: memory_model.memory(batch_size, n).total
    )
    if not rows_at_once:
        least = memory_model.memory(batch_size, 1)
        if whole.total <= least.total:
            return Sizing(memory_model, None, whole, False)
        return Sizing(memory_model, 1, least, False)
    own = memory_model.own_rows(batch_size)
    rows_at_once = -(-own // -(-own // rows_at_once))  # as many micro-batches, of even size
    return Sizing(memory_model, rows_at_once, memory_model.memory(batch_size, rows_at_once), True)
