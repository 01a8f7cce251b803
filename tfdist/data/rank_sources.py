"""The three ways for the ranks of a job to get the same global batches."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfdist.cluster.team import Team
from tfdist.data.arrays import ArraySource
from tfdist.data.batch import Batch, LocalShard, Wants
from tfdist.data.shares import (
    Shapes,
    inputs_of,
    join_parts,
    part_sizes,
    takes_share,
)
from tfdist.data.source import NoRows, ReadOptions, Source
from tfdist.errors import InputError, JobError
from tfdist.packing import fingerprint

_SAME_DATA_FIX = (
    "Seed whatever shuffles, splits or augments it, with the same seed on every rank "
    "(`keras.utils.set_random_seed(0)`, `random_state=0`). If each rank is meant to bring its own "
    "rows, pass sharded_input=True."
)


def same_on_all_ranks(source: Source, team: Team, prefix: str) -> Source:
    """Check that all ranks have the same data, and return the source to read it from.

    Arrays and a stream's first batch are compared here. Later batches are compared as they are
    read, unless the chief reads for all.
    """
    if team.size == 1:
        return source
    whole = isinstance(source, ArraySource)
    data = source.table if isinstance(source, ArraySource) else source.example
    where = "" if whole else " in the first batch"
    facts: dict[str, Any] = {f"the number of rows{where}": data.rows}
    facts |= {"the number of batches": source.batches, "the layout": data.layout}
    for name, array in data.named_arrays():
        facts[f"the checksum of {prefix}{name}{where}"] = fingerprint([array])
    team.require_same(f"the {prefix}data", facts, _SAME_DATA_FIX)
    if whole:
        return source
    cuttable = all(a.shape[:1] == (data.rows,) for a in inputs_of(data)) and _is_dense(data)
    return (ReadByChief if source.read_once and cuttable else ReadByAll)(source, team, prefix)


class RankSource(Source):
    """A multi-rank source. `read` yields this rank's batches, for `to_global_batches`."""

    # Whether a step may get a `LocalShard` from it.
    shares = True

    def __init__(self, own: Source | None, team: Team, prefix: str) -> None:
        self._own, self.team, self._prefix = own, team, prefix
        if own is not None:
            self.example, self.endless, self.even = own.example, own.endless, own.even
            self.varying, self.depends_on = own.varying, own.depends_on

    @property
    def batches(self) -> int | None:  # type: ignore[override]
        return self._own.batches if self._own else None

    def read(self, epoch: int) -> Iterator[Batch]:
        return self._own.read(epoch) if self._own else iter(())

    def drop_read_ahead(self) -> None:
        if self._own:
            self._own.drop_read_ahead()

    def on_epoch_begin(self) -> None:
        if self._own:
            self._own.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if self._own:
            self._own.on_epoch_end()

    @abstractmethod
    def to_global_batches(self, held: list[Batch], count: int, wants: Wants) -> list[Batch]:
        """Return the next `count` global batches from `held`, which is empty if ours ran out."""

    def _batch(self, own: Any, shapes: Shapes, rest: Batch, wants: Wants) -> Batch:
        """Assemble this rank's form of a global batch.

        `own` lists this rank's input arrays. `rest` has the targets, the weights and, unless the
        step takes a `LocalShard`, all of x.
        """
        if not takes_share(wants, shapes):
            return rest
        return rest._replace(x=LocalShard(Batch(self.example.x).with_arrays(own).x))

    def _rest(self, arrays: list[Any], with_x: bool) -> Batch:
        return (self.example if with_x else self.example._replace(x=None)).with_arrays(arrays)


class ReadByAll(RankSource):
    """A source that every rank reads in full, comparing checksums with the others."""

    shares = False

    def to_global_batches(self, held: list[Batch], count: int, wants: Wants) -> list[Batch]:
        if isinstance(self._own, ArraySource):  # compared as a whole
            return held
        facts = {"the number of batches that are left": len(held)}
        facts["the checksum of a batch"] = fingerprint(a for each in held for a in each.arrays())
        self.team.require_same(f"the {self._prefix}data", facts, _SAME_DATA_FIX)
        return held


class ReadByChief(RankSource):
    """A source that only the chief reads, sending each rank its rows of the same global batches."""

    def read(self, epoch: int) -> Iterator[Batch]:
        return super().read(epoch) if self.team.rank == 0 else iter(())

    def to_global_batches(self, held: list[Batch], count: int, wants: Wants) -> list[Batch]:
        def cut(_: list[Any]) -> list[Any]:
            return list(zip(*(self._cut(batch, wants) for batch in held), strict=True))

        return [
            self._batch(own, shapes, self._rest(rest, not takes_share(wants, shapes)), wants)
            for own, shapes, rest in self.team.gather_and_scatter("reading data", None, cut)
        ]

    def _cut(self, batch: Batch, wants: Wants) -> list[Any]:
        inputs, sizes = inputs_of(batch), part_sizes(batch.rows, self.team.size)
        shapes = [[(size, *array.shape[1:]) for array in inputs] for size in sizes]
        shared = takes_share(wants, shapes)
        rest = (batch._replace(x=None) if shared else batch).arrays()
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        inputs = inputs if shared else []
        return [([array[start:stop] for array in inputs], shapes, rest) for start, stop in spans]


class ShardedSource(RankSource):
    """A source of each rank's own rows. Targets and weights are shared; inputs stay local."""

    def __init__(self, own: Source | None, team: Team, prefix: str) -> None:
        super().__init__(own, team, prefix)
        if own and not _is_dense(own.example):
            raise InputError(
                f"The {prefix}data is ragged or sparse, which sharded_input=True cannot share. "
                "Make each batch dense; its length may differ from rank to rank."
            )
        everyone = team.gather("opening its data", own and [_kinds(own.example), own.endless])
        with_rows = [rank for rank, facts in enumerate(everyone) if facts]
        if not with_rows:
            raise NoRows(f"No rank has any {prefix}rows. Check the filter or split that made them.")
        first = with_rows[0]
        for rank in with_rows:
            if everyone[rank][0] != everyone[first][0]:
                raise JobError(
                    f"The {prefix}data of rank {rank} has {everyone[rank][0]}, but that of rank "
                    f"{first} has {everyone[first][0]}. Pass the same kinds of arrays on each."
                )
        # All ranks judge the model by the same rows, so that they come to the same plan.
        sent = tuple(own.example) if own and team.rank == first else None
        self.example = Batch(*team.agree("opening its data", sent, lambda each: each[first]))
        if own:  # a named tuple arrives as a plain one
            self.example = own.example.with_arrays(self.example.arrays())
        self.endless, self.even = any(everyone[rank][1] for rank in with_rows), False
        counts = team.gather("opening its data", own.batches if own else 0)
        self._batches: int | None = None if None in counts else max(counts)
        # Called when the parts differ in length, and are about to be padded.
        self.on_padding: Callable[[], None] = lambda: None

    @property
    def rows_a_batch(self) -> int:
        return self.example.rows * self.team.size

    @property
    def batches(self) -> int | None:  # type: ignore[override]
        return self._batches

    @property
    def has_rows(self) -> bool:
        return self._own is not None

    def local_source(self) -> Source:
        """Return a source of this rank's rows, or of another rank's first batch if it has none."""
        return self._own or ArraySource(self.example, ReadOptions(batch_size=self.example.rows))

    def to_global_batches(self, held: list[Batch], count: int, wants: Wants) -> list[Batch]:
        own_shapes = [[array.shape for array in inputs_of(batch)] for batch in held]
        by_rank = self.team.gather("reading data", own_shapes)
        steps = [_filled([each and each[step] for each in by_rank]) for step in range(count)]
        whole = [not takes_share(wants, shapes) for shapes in steps]
        sent = [
            (batch if with_x else batch._replace(x=None)).arrays()
            for batch, with_x in zip(held, whole, strict=False)
        ]

        def join(by_rank: list[Any]) -> list[Any]:
            return [join_parts([each[step] for each in by_rank if each]) for step in range(count)]

        dealt = []
        for step, rest in enumerate(self.team.agree("reading data", sent, join)):
            shapes, own = steps[step], held and inputs_of(held[step])
            if len({tuple(shape[1:] for shape in each) for each in shapes}) > 1:
                self.on_padding()
            dealt.append(self._batch(own, shapes, self._rest(rest, whole[step]), wants))
        return dealt


def _filled(shapes: list[Any]) -> Shapes:
    """Give each rank that has run out of data another rank's shapes, with zero rows."""
    some = next(filter(None, shapes))
    return [each or [(0, *shape[1:]) for shape in some] for each in shapes]


def _kinds(batch: Batch) -> str:
    def kind(array: np.ndarray) -> str:
        return f"{array.ndim}-D {'text' if array.dtype.kind in 'OSU' else array.dtype}"

    return ", ".join(f"{name} as {kind(array)}" for name, array in batch.named_arrays())


def _is_dense(batch: Batch) -> bool:
    return all(isinstance(array, np.ndarray) for array in batch.arrays())
