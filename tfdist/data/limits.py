"""Checks for token ids and class labels that are out of range.

Keras on a CPU raises on them. XLA and GPUs silently clamp an id and turn a label into NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from tfdist.data.batch import Batch
from tfdist.errors import InputError


class Limit(NamedTuple):
    array: str  # as `Batch.named_arrays` names it
    kind: Literal["ids", "labels"]
    size: int


def check_stack(stack: Batch, limits: Sequence[Limit], prefix: str) -> Batch:
    """Check stacked batches at once. An error gives the row within its own batch."""
    try:
        return check_limits(stack, limits, prefix, whole=False)
    except InputError:
        pass
    for index in range(stack.rows):
        check_limits(stack.map(itemgetter(index)), limits, prefix, whole=False)
    return stack


def check_limits(batch: Batch, limits: Sequence[Limit], prefix: str, whole: bool) -> Batch:
    """Return the batch, or raise InputError if it has an id or label that is out of range.

    `whole` means that the batch is all of the data, so its row numbers are the user's.
    """
    arrays = dict(batch.named_arrays()) if limits else {}
    for name, kind, count in limits:
        values = arrays.get(name)
        lowest = -count if kind == "ids" else 0  # Keras counts a negative id from the end
        if not isinstance(values, np.ndarray) or not values.size:
            continue
        if values.min() < lowest or values.max() >= count:
            index = tuple(np.argwhere((values < lowest) | (values >= count))[0])
            found = f"{values[index]} in row {index[0]}{'' if whole else ' of a batch'}"
            raise InputError(
                f"{prefix}{name} has {found}, but the Embedding that reads it has input_dim="
                f"{count}. Use ids below that, or raise input_dim."
                if kind == "ids"
                else f"{prefix}{name} has {found}, but the model tells {count} classes apart. "
                f"Number the classes from 0 to {count - 1}, or widen the last layer. If it marks "
                f"what to skip, give the loss ignore_class={values[index]}."
            )
    return batch
