"""Sources for `tf.data.Dataset`s and tensorflow-datasets builders."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.data.source import ReadOptions, Source
from tfdist.data.streams import IterableSource, first_batch
from tfdist.data.tf_groups import GroupedPass, group_size, grouped, reads_outside_state
from tfdist.errors import InputError

_SHUFFLE_BUFFER_ROWS = 10_000


def open_dataset(dataset: Any, reading: ReadOptions) -> Source:
    try:
        if isinstance(dataset, tf.data.Dataset) and _is_unbatched(dataset, reading):
            return _RowDatasetSource(dataset, reading)
        return _BatchDatasetSource(dataset, reading)
    except tf.errors.OpError as error:
        raise InputError(
            f"The {reading.prefix}dataset fails on its first batch. Correct its pipeline; rows "
            f"of unequal shape must be resized or padded first. TensorFlow says: {error.message}"
        ) from error


def dataset_from_builder(builder: Any, reading: ReadOptions) -> tf.data.Dataset:
    """Return the (input, target) rows of the builder's split that suits this call."""
    own_split = 'pass `builder.as_dataset(split="...")`, mapped to (x, y) pairs'
    if not builder.is_prepared():
        raise InputError(
            f'The data set "{builder.name}" has not been prepared, and tfdist downloads nothing. '
            "Call `builder.download_and_prepare()` first."
        )
    split = next((name for name in reading.splits if name in builder.info.splits), None)
    if split is None:
        raise InputError(
            f'The data set "{builder.name}" has no {" or ".join(reading.splits)} split, only '
            f"{', '.join(builder.info.splits)}. To choose one, {own_split}."
        )
    if builder.info.supervised_keys is None:
        raise InputError(
            f'The data set "{builder.name}" does not say which feature is the input and which '
            f"the target. To say so, {own_split}."
        )
    return builder.as_dataset(split=split, as_supervised=True, shuffle_files=False)


class _Passes:
    """An iterable over a dataset that frees each finished iterator on another thread.

    Freeing an iterator can wait 0.4 s for its autotuner.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return self._drain([iter(self._dataset)])

    @staticmethod
    def _drain(holder: list[Iterator[Any]]) -> Iterator[Any]:
        yield from holder[0]
        threading.Thread(target=holder.clear, name="tfdist-release", daemon=False).start()


class _Reader:
    """A reader of a batched dataset, which fetches in groups where that is safe and faster."""

    def __init__(self, dataset: Any, reading: ReadOptions) -> None:
        self.size, self._reading = group_size(dataset), reading
        self._passes = _Passes(grouped(dataset, self.size) if self.size > 1 else dataset)
        self.latest: GroupedPass

    def start(self) -> Iterator[Batch]:
        if self.size == 1:
            return (_to_batch(element, self._reading) for element in self._passes)
        self.latest = GroupedPass(self._passes, self._reading)
        return self.latest


class _BatchDatasetSource(IterableSource):
    read_once = True

    def __init__(self, dataset: Any, reading: ReadOptions) -> None:
        count = int(dataset.cardinality() if callable(dataset.cardinality) else dataset.cardinality)
        self._dataset, self._reader = dataset, _Reader(dataset, reading)
        self.stack_size, endless = self._reader.size, count == tf.data.INFINITE_CARDINALITY
        super().__init__((), reading, count if count >= 0 else None, endless)
        first = tf.nest.flatten(dataset.element_spec)[0]
        self.even = isinstance(first, tf.TensorSpec) and first.shape[:1].is_fully_defined()
        specs = Batch.unpack(dataset.element_spec).named_arrays()
        self.varying = next((name for name, spec in specs if _has_open_length(spec)), None)

    def stack(self, most: int) -> Batch:
        return self._reader.latest.stack(most)

    def drop_read_ahead(self) -> None:
        # Otherwise the pass goes on, and a seeded shuffle begins in the order that Keras gets.
        if reads_outside_state(self._dataset):
            super().drop_read_ahead()

    def _new_pass(self) -> Iterator[Batch]:
        return self._reader.start()


class _RowDatasetSource(Source):
    """A dataset of single rows, as `tfds.load` returns: batched and shuffled like arrays."""

    read_once = True

    def __init__(self, dataset: tf.data.Dataset, reading: ReadOptions) -> None:
        self._dataset = dataset
        self._reading = reading
        self._batch_size = reading.batch_size or reading.default_batch_size
        rows = int(dataset.cardinality())
        self.endless = rows == tf.data.INFINITE_CARDINALITY
        self.batches = math.ceil(rows / self._batch_size) if rows >= 0 else None
        self._reader = _Reader(dataset.batch(self._batch_size), reading)
        self.example = first_batch(self._reader.start(), reading)
        self.stack_size = self._reader.size

    def read(self, epoch: int) -> Iterator[Batch]:
        if self._reading.shuffle:
            seed = int(self._reading.random(epoch).integers(1, 2**31))
            rows = self._dataset.shuffle(_SHUFFLE_BUFFER_ROWS, seed, reshuffle_each_iteration=False)
            self._reader = _Reader(rows.batch(self._batch_size), self._reading)
        return self._reader.start()

    def stack(self, most: int) -> Batch:
        return self._reader.latest.stack(most)


def _has_open_length(spec: Any) -> bool:
    known_rank = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
    return known_rank and not spec.shape[1:].is_fully_defined()


def _is_unbatched(dataset: tf.data.Dataset, reading: ReadOptions) -> bool:
    specs = Batch.unpack(dataset.element_spec)
    inputs, targets = (
        [spec.shape.rank for spec in tf.nest.flatten(part) if hasattr(spec, "shape")]
        for part in (specs.x, specs.y)
    )
    return 0 in targets or set(inputs) == {0} or inputs == [r - 1 for r in reading.input_ranks]


def _to_batch(element: Any, reading: ReadOptions) -> Batch:
    return reading.prepare(Batch.unpack(element).map(_to_host))


def _to_host(value: Any) -> Any:
    if isinstance(value, tf.distribute.DistributedValues):  # from a dataset the user distributed
        value = tf.concat(value.values, axis=0)
    if isinstance(value, tf.experimental.Optional):
        return _to_host(value.get_value()) if value.has_value() else None
    if not isinstance(value, tf.Tensor):
        return value
    # asarray shares the tensor's memory where .numpy() copies it.
    return value.numpy() if value.dtype == tf.string else np.asarray(value)
