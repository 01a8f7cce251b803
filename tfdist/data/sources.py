"""Recognizing the kind of data, and opening the matching source."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from tfdist.data.arrays import ArraySource, read_arrays, split_arrays
from tfdist.data.batch import Batch
from tfdist.data.convert import is_array_like
from tfdist.data.source import ReadOptions, Source
from tfdist.data.streams import IterableSource, PyDatasetSource
from tfdist.errors import InputError


def open_source(data: Batch, reading: ReadOptions) -> Source:
    x = data.x
    if not is_stream(x):
        return ArraySource(read_arrays(data, reading.prefix), reading, given=data)
    if data.y is not None or data.weights is not None:
        raise InputError(
            f"{reading.prefix}x is a {type(x).__name__}, so it must supply the targets and sample "
            "weights too. Have it yield (x, y) or (x, y, sample_weight), and pass neither apart."
        )
    if isinstance(x, keras.utils.PyDataset):
        return PyDatasetSource(x, reading)
    if _is_tfds_builder(x) or (hasattr(x, "element_spec") and not isinstance(x, Iterator)):
        from tfdist.data.tf_data import dataset_from_builder, open_dataset

        return open_dataset(dataset_from_builder(x, reading) if _is_tfds_builder(x) else x, reading)
    count = _length(x)
    endless = count == sys.maxsize  # as grain counts a dataset that repeats
    return IterableSource(x, reading, None if endless else count, endless)


def open_split(
    data: Batch, fraction: float, training: ReadOptions, validation: ReadOptions, may_be_empty: bool
) -> tuple[Source | None, Source | None]:
    """Open the training and validation parts of a `validation_split`; an empty part is None."""
    if is_stream(data.x):
        raise InputError(
            f"validation_split needs arrays, but x is a {type(data.x).__name__}. Split the data "
            "yourself and pass validation_data."
        )
    parts = split_arrays(read_arrays(data, training.prefix), fraction, may_be_empty)
    kept, held_out = (
        ArraySource(part, reading, from_split=True) if part.rows else None
        for part, reading in zip(parts, (training, validation), strict=True)
    )
    return kept, held_out


def changes_when_read(x: Any) -> bool:
    """Return whether reading this data changes what the next reader gets, as with a generator."""
    if hasattr(x, "element_spec") and not isinstance(x, Iterator):
        from tfdist.data.tf_groups import draws_at_random

        return draws_at_random(x)
    return is_stream(x) and not _is_tfds_builder(x)


def is_stream(x: Any) -> bool:
    if isinstance(x, Mapping) and any(hasattr(value, "element_spec") for value in x.values()):
        raise InputError(
            f"x is a dict of datasets ({', '.join(map(str, x))}). Pass one of them, or combine "
            "them with tf.data.Dataset.zip."
        )
    if is_array_like(x) or isinstance(x, tuple | list | Mapping | str | bytes):
        return False
    return isinstance(x, Iterable | keras.utils.PyDataset) or _is_tfds_builder(x)


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:  # also from a PyTorch DataLoader, whose dataset may have no length
        return None


def _is_tfds_builder(x: Any) -> bool:
    return "tensorflow_datasets" in sys.modules and hasattr(x, "as_dataset")
