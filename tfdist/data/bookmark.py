"""Recording the read position in the data, and restoring it in another process."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.team import Team
from tfdist.data.batch import Batch
from tfdist.data.rank_sources import ShardedSource
from tfdist.data.source import Source
from tfdist.packing import Summary, alike, fingerprint, summarize


@dataclass
class Bookmark:
    """A position in the data, with what is needed to replay up to it and to verify the replay."""

    # For each epoch so far: its number, whether it began a pass, and the batches that it took.
    epochs: list[tuple[int, bool, int]] = field(default_factory=list)
    # Whether the last of those epochs has ended, and its pass too.
    epoch_ended: bool = True
    pass_ended: bool = True
    # From the start of the latest pass: its first batch's checksum, and the global RNG states.
    first_batch: int | None = None
    generators: Any = None
    # Summaries of some batches of the latest pass. None turns sampling off, as without checkpoints.
    samples: list[list[Summary]] | None = None
    # Set by `replay` if the data differs from the saved run's.
    differs: bool = False

    @property
    def latest_pass(self) -> list[tuple[int, bool, int]]:
        starts = [index for index, (_, fresh, _) in enumerate(self.epochs) if fresh]
        return self.epochs[starts[-1] :] if starts else []

    def begin_pass(self, source: Source, epoch: int) -> Iterator[Batch]:
        self.first_batch, self.generators = None, global_generators()
        batches = source.read(epoch)
        if self.samples is None:
            return batches
        self.samples = []
        return map(partial(self._note, self.samples), itertools.count(), batches)

    def _note(self, samples: list[list[Summary]], index: int, batch: Batch) -> Batch:
        if index == 0:
            self.first_batch = fingerprint(batch.arrays())
        # Sample the first 32, then 16 per doubling: no gap exceeds 1/16 of the batches before it.
        if index % (1 << max(0, index.bit_length() - 5)) == 0:
            samples.append([summarize(array, groups=4) for array in batch.arrays()])
        return batch


def replay(source: Source, mark: Bookmark, team: Team) -> Iterator[Batch]:
    """Repeat the bookmarked run's reads of `source`, and return the rest of the latest pass.

    Earlier passes are only started, which is enough to advance a `tf.data` shuffle. A generator is
    read through all of them.
    """
    latest = len(mark.epochs) - len(mark.latest_pass)
    batches: Iterator[Batch] = iter(())
    then, missing = replace(mark), []
    mark.samples = []
    for index, (epoch, fresh, taken) in enumerate(mark.epochs):
        source.on_epoch_begin()
        if index == latest:
            set_global_generators(then.generators)
            batches = mark.begin_pass(source, epoch)
        elif fresh and source.depends_on != "epoch":
            batches = source.read(epoch)
        in_full = index >= latest or source.depends_on == "batches"
        read = sum(1 for _ in itertools.islice(batches, taken if in_full else int(fresh)))
        missing.append(in_full and read < taken)
        if mark.epoch_ended or index + 1 < len(mark.epochs):
            source.on_epoch_end()
    if then.samples is None:  # checkpoint format 1
        same = None in (then.first_batch, mark.first_batch) or then.first_batch == mark.first_batch
    else:  # the saved run may have read ahead
        same = all(map(alike, then.samples, mark.samples))
        if isinstance(source, ShardedSource) and any(missing[latest:]):
            same = same and len(then.samples) == len(mark.samples)
    # A step needs a batch on only one rank: shards may be uneven, and the chief may read for all.
    by_epoch = zip(*team.gather("resuming", missing), strict=True)
    mark.differs = any(map(all, by_epoch)) or not same
    return batches


def global_generators() -> Any:
    """Return Python's and NumPy's global RNG states, which loaders and callbacks draw from."""
    version, words, gauss = random.getstate()
    return (version, np.array(words, "uint32"), gauss), np.random.get_state(legacy=False)


def set_global_generators(state: Any) -> None:
    if state is not None:
        (version, words, gauss), numpy_state = state
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(numpy_state)
