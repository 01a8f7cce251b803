"""`Source`, the interface through which the loop reads every kind of data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tfdist.data.batch import Batch
from tfdist.errors import InputError

DEFAULT_BATCH_SIZE = 32


class NoRows(InputError):
    """Raised for data with no rows, which is allowed only on a rank with `sharded_input`."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options with which one call reads its data."""

    batch_size: int | None = None
    default_batch_size: int = DEFAULT_BATCH_SIZE
    steps: int | None = None
    shuffle: bool | str = False
    seed: int = 0
    # Applied to arrays once and to a stream's every batch: matches targets to outputs, and so on.
    prepare: Callable[[Batch], Batch] = lambda batch: batch
    # The rank that the model declares for each input, where that shows data to be unbatched.
    input_ranks: tuple[int, ...] = ()
    # The splits of a tensorflow-datasets builder that suit this call, best first.
    splits: tuple[str, ...] = ("train",)
    # Goes before "x" and "y" in messages.
    prefix: str = ""

    def random(self, epoch: int) -> np.random.Generator:
        """Return the RNG for an epoch's order, which depends only on the seed and the epoch."""
        return np.random.default_rng([self.seed, epoch])


class Source(ABC):
    """Data that is read in passes, one global batch after another."""

    example: Batch
    batches: int | None = None  # in one pass, where known
    endless: bool = False
    even: bool = False  # whether every batch is known to have the same number of rows
    varying: str | None = None  # the name of an array whose row shape may vary between batches
    # What a pass depends on: the seed and the epoch alone, how many passes came before it, or
    # how many batches those have used up.
    depends_on: Literal["epoch", "passes", "batches"] = "passes"
    # Whether it saves work for one rank to read it and send the others their rows.
    read_once: bool = False
    # The most batches that `stack` gives at once; 1 if it is not to be called.
    stack_size: int = 1

    @property
    def rows_a_batch(self) -> int:
        """The number of rows in the first global batch."""
        return self.example.rows

    @abstractmethod
    def read(self, epoch: int) -> Iterator[Batch]:
        """Start a pass, in the order for `epoch`."""

    def stack(self, most: int) -> Batch:
        """Stack the last batch read with the next ones, `most` in all at most, consuming them."""
        raise NotImplementedError

    def drop_read_ahead(self) -> None:  # noqa: B027
        """Have the first pass read the example again, since a callback may change the data."""

    def on_epoch_begin(self) -> None:  # noqa: B027
        """Signal the start of an epoch. Only a PyDataset uses it."""

    def on_epoch_end(self) -> None:  # noqa: B027
        """Signal the end of an epoch. Only a PyDataset uses it."""


def check_rows(batch: Batch, prefix: str) -> None:
    named = list(batch.named_arrays())
    if batch.x is None or not named:
        raise InputError(f"{prefix}x is missing. Pass the model's inputs.")
    first_name, first = named[0]
    for name, array in named[1:]:
        if array.shape[0] != first.shape[0]:
            raise InputError(
                f"{prefix}{name} has {array.shape[0]} rows, but {prefix}{first_name} has "
                f"{first.shape[0]}. Pass the same rows for every input, target and sample weight."
            )
    if first.shape[0] == 0:
        raise NoRows(
            f"{prefix}{first_name} has no rows. Check the filter or split that produced it."
        )
