"""A pass whose blocks begin and end at the same batches on every rank."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing, suppress

from tfdist.data.batch import Batch, Block, Wants
from tfdist.data.blocks import StreamedPass, StreamOptions, is_slow, read_batches
from tfdist.data.prefetch import Stalled, prefetched, waiting
from tfdist.data.rank_sources import RankSource


class RankPass(StreamedPass):
    """A streamed pass that keeps the ranks in step.

    A background thread reads ahead, but ranks communicate only on the main thread, between runs.
    """

    def __init__(
        self, batches: Iterator[Batch], delivery: StreamOptions, source: RankSource, wants: Wants
    ) -> None:
        super().__init__(batches, delivery)
        self._source, self._wants = source, wants
        self._dealt_out = False

    def take(self, limit: int | None) -> Iterator[Block]:
        batches = itertools.islice(self._batches, limit)
        chunks = prefetched(iter(lambda: read_batches(batches, self._capacity, is_slow), []))
        with closing(waiting(chunks, self._delivery.gives_up)) as delivered:
            yield from self._blocks(self._dealt(delivered))

    def _dealt(self, chunks: Iterator[list[Batch]]) -> Iterator[Batch]:
        held: list[Batch] = []
        while True:
            own: int | None = None
            with suppress(Stalled):
                held = held or next(chunks, [])
                own = len(held)
            counts = self._source.team.gather("reading data", own)
            if None in counts:  # all ranks give up with the one whose loader has stalled
                raise Stalled
            if not (count := min(filter(None, counts), default=0)):
                return
            dealt, held = (
                self._source.to_global_batches(held[:count], count, self._wants),
                held[count:],
            )
            for position, batch in enumerate(dealt, start=1):
                self._dealt_out = position == count
                yield batch

    def _is_due(self, seconds: float) -> bool:
        return self._dealt_out
