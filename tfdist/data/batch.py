"""`Batch` and `Block`, the two forms in which data reaches an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import keras

from tfdist.errors import InputError


class Batch(NamedTuple):
    """Rows of inputs, targets and sample weights; each is an array, a nest of arrays or None."""

    x: Any
    y: Any = None
    weights: Any = None

    @classmethod
    def unpack(cls, element: Any) -> Batch:
        """Make a batch from `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
        if not isinstance(element, tuple | list):
            return cls(element)
        if not 1 <= len(element) <= 3:
            raise InputError(
                f"Expected x, (x, y) or (x, y, sample_weight), but got {len(element)} items. "
                "Group several inputs or targets in a tuple or dict: ((x1, x2), y)."
            )
        return cls(*element)

    def map(self, function: Callable[[Any], Any]) -> Batch:
        return keras.tree.map_structure(lambda a: None if a is None else function(a), self)

    def arrays(self) -> list[Any]:
        return [array for array in keras.tree.flatten(self) if array is not None]

    def with_arrays(self, arrays: Iterable[Any]) -> Batch:
        """Return a batch of the same structure, with `arrays` in place of `self.arrays()`."""
        given = iter(arrays)
        leaves = [None if leaf is None else next(given) for leaf in keras.tree.flatten(self)]
        return keras.tree.pack_sequence_as(self, leaves)

    def named_arrays(self) -> Iterator[tuple[str, Any]]:
        for name, part in zip(PART_NAMES, self, strict=True):
            yield from named_leaves(name, part)

    @property
    def rows(self) -> int:
        return next((int(array.shape[0]) for array in self.arrays() if len(array.shape)), 0)

    @property
    def layout(self) -> str:
        """The nesting, and the shape and dtype of each array's rows."""
        return repr(self.map(lambda array: f"{array.shape[1:]} {array.dtype}"))


PART_NAMES = ("x", "y", "sample_weight")


def named_leaves(name: str, nest: Any) -> Iterator[tuple[str, Any]]:
    """Yield (name, array) for each array of a nest, with names such as `y["price"]`."""
    for path, leaf in keras.tree.flatten_with_path(nest):
        if leaf is not None:
            yield name + "".join(subscript(key) for key in path), leaf


def subscript(key: object) -> str:
    return f'["{key}"]' if isinstance(key, str) else f"[{key}]"


class LocalShard(NamedTuple):
    """One rank's rows of a global batch's `x`, used in place of the whole `x`."""

    own: Any


# The form of `x` that a step needs when each rank holds a part: all rows, or a `LocalShard` if
# all parts have the same shape.
Wants = Literal["whole", "even share"]


@dataclass(frozen=True)
class Block:
    """Consecutive batches of one shape, on the device, for one compiled loop to work through.

    Batch `i`, for `start <= i < stop`, is `table` indexed by `order[i]`: a vector of row numbers
    where the table holds rows, one number where it holds stacked batches. With no `order`, the
    table is itself the only batch.
    """

    table: Batch
    order: Any = None
    start: int = 0
    stop: int = 1

    @property
    def rows(self) -> int:
        """The number of rows in each batch."""
        if self.order is None:
            return self.table.rows
        return int((*self.order.shape[1:], *self.table.arrays()[0].shape[1:])[0])
