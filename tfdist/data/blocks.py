"""One pass over a source, cut into blocks that a compiled loop can work through."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import keras
import numpy as np

from tfdist.data.arrays import ArraySource
from tfdist.data.batch import Batch, Block
from tfdist.data.convert import is_text
from tfdist.data.prefetch import prefetched, waiting
from tfdist.data.resident import pad
from tfdist.data.source import Source

# Stacking costs a copy and saves a call from Python, so it pays only for small batches.
_STACK_BYTES = 2 << 20
_STACK_BATCHES = 64
# After this long a partial stack is sent, so that the device and the progress bar keep moving.
_STACK_SECONDS = 0.1


class Place(Protocol):
    def __call__(self, arrays: Any, row_axis: int | None = None) -> Any:
        """Move a nest of arrays to the devices. `row_axis` is where a batch's rows lie, if any."""


class Pass(Protocol):
    def take(self, limit: int | None) -> Iterator[Block]:
        """Yield the next `limit` batches, or all that are left, in blocks. Read no further."""


class ResidentPass:
    """A pass over arrays that stay on the device, so that an epoch sends only the row order."""

    def __init__(
        self, source: ArraySource, table: Batch, epoch: int, place: Place, position: int
    ) -> None:
        self._source, self._table, self._place = source, table, place
        order = source.order(epoch)
        self._full_batches = source.rows // source.batch_size
        in_full_batches, self._left_over = np.split(order, [self._full_batches * source.batch_size])
        batches = in_full_batches.reshape(self._full_batches, source.batch_size)
        self._order = place(pad(batches, table.rows // source.batch_size))
        self._position = position

    def take(self, limit: int | None) -> Iterator[Block]:
        start, total = self._position, self._full_batches + bool(len(self._left_over))
        stop = self._position = total if limit is None else min(total, start + limit)
        if start < self._full_batches:
            yield Block(self._table, self._order, start, min(stop, self._full_batches))
        if start <= self._full_batches < stop:
            yield Block(self._place(self._source.take(self._left_over), 0))


@dataclass(frozen=True)
class StreamOptions:
    """How a stream's batches reach a step."""

    place: Place
    # The most batches in one block.
    most: int = sys.maxsize
    # Polled during a long wait for a batch; True abandons the wait.
    gives_up: Callable[[], bool] = lambda: False
    # Whether a background thread reads, which overlaps with the steps and lets a wait be abandoned.
    threaded: bool = True


class StreamedPass:
    """A pass that reads, stacks and sends batches while the device works on earlier ones."""

    def __init__(self, batches: Iterator[Batch], delivery: StreamOptions) -> None:
        self._batches, self._delivery, self._place = batches, delivery, delivery.place

    def take(self, limit: int | None) -> Iterator[Block]:
        blocks = self._read(limit)
        if not self._delivery.threaded:
            return blocks
        return waiting(prefetched(blocks), self._delivery.gives_up)

    def _read(self, limit: int | None) -> Iterator[Block]:
        return self._blocks(itertools.islice(self._batches, limit))

    def _blocks(self, batches: Iterator[Batch]) -> Iterator[Block]:
        if self._delivery.most == 1:
            yield from map(self._lone, batches)
            return
        for _, alike in itertools.groupby(batches, _layout):
            stacking = False
            while members := read_batches(alike, self._capacity, self._is_due):
                # Once started, keep stacking: which program runs a batch must not depend on timing.
                stacking = stacking or len(members) > 1
                yield self._stacked(members) if stacking else self._lone(members[0])

    def _lone(self, batch: Batch) -> Block:
        return Block(self._place(batch, 0))

    def _stacked(self, members: list[Batch]) -> Block:
        stack = keras.tree.map_structure(
            lambda *arrays: None if arrays[0] is None else np.stack(arrays), *members
        )
        return self._filled(stack, self._capacity(members[0]))

    def _filled(self, stack: Batch, size: int) -> Block:
        """Pad a stack to `size` batches, so that XLA compiles one shape. The padding never runs."""
        count = stack.rows
        if count < size:
            stack = stack.map(lambda array: array[np.minimum(np.arange(size), count - 1)])
        return Block(self._place(stack, 1), self._place(np.arange(size)), stop=count)

    def _capacity(self, batch: Batch) -> int:
        return min(capacity(batch), self._delivery.most)

    def _is_due(self, seconds: float) -> bool:
        return is_slow(seconds)


class StackedPass(StreamedPass):
    """A pass over a source that stacks its own batches, so Python handles only one per stack."""

    def __init__(
        self,
        batches: Iterator[Batch],
        delivery: StreamOptions,
        source: Source,
        check: Callable[[Batch], Batch],
    ) -> None:
        super().__init__(batches, delivery)
        self._source, self._check = source, check

    def _read(self, limit: int | None) -> Iterator[Block]:
        size, usual = min(self._source.stack_size, self._delivery.most), self._source.example.rows
        left = sys.maxsize if limit is None else limit
        while left and (first := next(self._batches, None)) is not None:
            loops = first.rows == usual
            stack = self._check(self._source.stack(min(left, size) if loops else 1))
            left -= stack.rows
            yield self._filled(stack, size) if loops else self._lone(first)


def read_batches(
    batches: Iterator[Batch], capacity: Callable[[Batch], int], is_due: Callable[[float], bool]
) -> list[Batch]:
    """Read as many batches as one stack holds, or fewer once `is_due(elapsed seconds)`."""
    members, began = list(itertools.islice(batches, 1)), time.monotonic()
    for batch in itertools.islice(batches, capacity(members[0]) - 1 if members else 0):
        members.append(batch)
        if is_due(time.monotonic() - began):
            break
    return members


def is_slow(seconds: float) -> bool:
    return seconds > _STACK_SECONDS


def capacity(batch: Batch) -> int:
    arrays = batch.arrays()
    if any(not isinstance(array, np.ndarray) or is_text(array) for array in arrays):
        return 1
    return stack_size(sum(array.nbytes for array in arrays))


def stack_size(batch_bytes: int) -> int:
    return max(1, min(_STACK_BATCHES, _STACK_BYTES // max(1, batch_bytes)))


def _layout(batch: Batch) -> list[Any]:
    leaves = keras.tree.flatten(batch)
    return [None if leaf is None else (tuple(leaf.shape), leaf.dtype) for leaf in leaves]
