"""Data that arrives a batch at a time: generators, other iterables and PyDatasets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from tfdist.data.batch import Batch
from tfdist.data.convert import to_arrays
from tfdist.data.prefetch import bounded_map
from tfdist.data.source import NoRows, ReadOptions, Source


def first_batch(batches: Iterator[Batch], reading: ReadOptions) -> Batch:
    batch = next(batches, None)
    if batch is None or batch.rows == 0:
        raise NoRows(
            f"The {reading.prefix}data has no rows. Check the filter or split that produced it; "
            "a generator that has been read to its end must be created again."
        )
    return batch


class IterableSource(Source):
    """A source over any iterable of batches. Each pass iterates it anew; a generator continues."""

    def __init__(
        self,
        elements: Iterable[Any],
        reading: ReadOptions,
        batches: int | None,
        endless: bool = False,
    ) -> None:
        self._elements = elements
        self._reading = reading
        self.batches, self.endless = batches, endless
        # The first pass keeps the batch that was looked at, so that no row is lost or repeated.
        started = self._new_pass()
        self.example = first_batch(started, reading)
        self._first_pass: Iterator[Batch] | None = itertools.chain([self.example], started)
        self.even = isinstance(elements, Iterator)  # as Keras assumes of a generator
        self.depends_on = "batches" if isinstance(elements, Iterator) else "passes"

    def read(self, epoch: int) -> Iterator[Batch]:
        started, self._first_pass = self._first_pass, None
        return started or self._new_pass()

    def drop_read_ahead(self) -> None:
        if self.depends_on == "passes":  # a generator cannot go back, under Keras either
            self._first_pass = None

    def _new_pass(self) -> Iterator[Batch]:
        return map(partial(_owned_batch, reading=self._reading), self._elements)


class PyDatasetSource(Source):
    def __init__(self, dataset: Any, reading: ReadOptions) -> None:
        self._dataset = dataset
        self._reading = reading
        self.endless = self.batches is None
        first = [] if self.batches == 0 else [_owned_batch(dataset[0], reading)]
        self.example = first_batch(iter(first), reading)

    @property
    def batches(self) -> int | None:  # type: ignore[override]  # may change between epochs
        count: int | None = self._dataset.num_batches
        return count

    def read(self, epoch: int) -> Iterator[Batch]:
        count = self.batches
        indices: Iterable[int] = itertools.count() if count is None else range(count)
        if count is not None and self._reading.shuffle:
            indices = self._reading.random(epoch).permutation(count).tolist()
        return (_owned_batch(element, self._reading) for element in self._load(indices))

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._dataset.on_epoch_end()

    def _load(self, indices: Iterable[int]) -> Iterator[Any]:
        dataset = self._dataset
        pool: Executor
        if dataset.use_multiprocessing and dataset.workers > 0:
            # New workers for each pass, so that they see what on_epoch_end changed.
            pool = ProcessPoolExecutor(
                dataset.workers, initializer=_adopt_dataset, initargs=(dataset,)
            )
            return bounded_map(pool, _load_in_worker, indices, dataset.max_queue_size)
        if dataset.workers > 1:
            pool = ThreadPoolExecutor(dataset.workers)
            return bounded_map(pool, dataset.__getitem__, indices, dataset.max_queue_size)
        return map(dataset.__getitem__, indices)


def _owned_batch(element: Any, reading: ReadOptions) -> Batch:
    """Return a prepared copy of a batch: we read ahead, and a loader may reuse its buffer."""
    batch = to_arrays(Batch.unpack(element), prefix=reading.prefix)
    return reading.prepare(batch.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a))


_worker_dataset: Any = None


def _adopt_dataset(dataset: Any) -> None:
    global _worker_dataset
    _worker_dataset = dataset
    np.random.seed()  # forked workers would otherwise all draw the same augmentations


def _load_in_worker(index: int) -> Any:
    return _worker_dataset[index]
