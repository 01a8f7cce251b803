"""A pass whose blocks begin and end at the same batches on every rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing

from tfdist.data.batch import Batch, Block, Wants
from tfdist.data.blocks import Place, StreamedPass, capacity, gather, is_slow
from tfdist.data.prefetch import prefetched
from tfdist.data.rank_sources import RankSource


class RankPass(StreamedPass):
    """Another thread reads ahead, but the ranks talk only from this one, between two runs."""

    def __init__(
        self, batches: Iterator[Batch], place: Place, stack: bool, source: RankSource, wants: Wants
    ) -> None:
        super().__init__(batches, place, stack)
        self._source, self._wants = source, wants
        self._dealt_out = False

    def take(self, limit: int | None) -> Iterator[Block]:
        batches = itertools.islice(self._batches, limit)
        size = capacity if self._stack else lambda _: 1
        with closing(prefetched(iter(lambda: gather(batches, size, is_slow), []))) as chunks:
            yield from self._blocks(self._dealt(chunks))

    def _dealt(self, chunks: Iterator[list[Batch]]) -> Iterator[Batch]:
        held: list[Batch] = []
        while True:
            held = held or next(chunks, [])
            counts = self._source.team.gather("reading data", len(held))
            if not (count := min(filter(None, counts), default=0)):
                return
            dealt, held = self._source.deal(held[:count], count, self._wants), held[count:]
            for position, batch in enumerate(dealt, start=1):
                self._dealt_out = position == count
                yield batch

    def _is_due(self, seconds: float) -> bool:
        return self._dealt_out
