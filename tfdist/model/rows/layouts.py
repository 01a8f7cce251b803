"""How a tensor of the one-device step lies on the replicas, and what else is known of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tfdist.model.rows.sizes import ANY_ROWS, Size, product


class Rows(NamedTuple):
    """The layout in which each replica holds a window of `count` rows.

    The length of `axis` is `outer` x `count` x any size.
    """

    axis: int
    count: Size  # type: ignore[assignment]
    outer: int = 1


class Partial(NamedTuple):
    """The layout in which each replica holds a term, and `reduction` of them all is the tensor."""

    reduction: str


# None means that every replica holds the whole tensor.
Layout = Rows | Partial | None
SUM = Partial("Sum")

Shape = Sequence[Size | None]


@dataclass(frozen=True, eq=False, slots=True)
class TensorInfo:
    """What is known of a tensor. Sizes and values are those of the one-device step."""

    # None is an unknown rank. A size is None only in what is kept across a loop's turns.
    shape: Any
    # For a small integer tensor: an array of `Size`s, with None for an unknown entry.
    value: np.ndarray | None = None
    # For a list of tensors, unless it is empty. The list's layout is that of its elements.
    element: TensorInfo | None = None
    # For a list of axes that depends on unknown sizes: those it has, and those it may have.
    axes: tuple[frozenset[int], frozenset[int]] | None = None
    layout: Layout = None
    # Whether it derives from the batch or a random draw, and not from variables alone.
    varies: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        """An estimate of the number of elements."""
        return product(size for size in self.shape or () if size).estimate

    def sizes(self) -> list[Size | None] | None:
        return None if self.value is None else list(self.value.reshape(-1))

    @property
    def is_known(self) -> bool:
        """Whether the batch's row count is all that its value depends on."""
        sizes = self.sizes()
        return sizes is not None and all(s and set(s.symbols) <= {*ANY_ROWS.symbols} for s in sizes)

    def integers(self) -> list[int] | None:
        """Return the entries, if all of them are constants."""
        sizes = self.sizes()
        if sizes is None or any(size is None or size.symbols for size in sizes):
            return None
        return [size.factor for size in sizes if size]


@dataclass(frozen=True)
class Lane:
    """An axis along which an op can be cut: each part of it gives that part of the result."""

    # The axis in each input and output that has it, by position.
    inputs: Mapping[int, int]
    outputs: Mapping[int, int]
    # What joins the parts of the other outputs. With None, each part gives all of them.
    reduction: str | None = None
    # The inputs in which a row of zeros adds nothing to that sum.
    linear: Sequence[int] = ()
    # The entry that gives the axis's size, in each input that is a shape.
    shapes: Mapping[int, int] = field(default_factory=dict)
    # Where the axis changes size: the outputs' `Rows.outer` over the inputs'.
    scale: Fraction | None = None


class OpSplits(NamedTuple):
    """A rule's description of one op: its lanes and what is known of its outputs."""

    lanes: Sequence[Lane] = ()
    # Of each output, as far as the rule knows.
    shapes: Sequence[Shape | None] = ()
    # What the rule knows of outputs that are lists or come out of one, by position.
    facts: Mapping[int, TensorInfo] = {}


def merge_infos(first: TensorInfo | None, second: TensorInfo | None) -> TensorInfo | None:
    """Return the fact that holds for both. None stands for the elements of an empty list."""
    if first is None or second is None:
        return first or second
    shape = value = None
    if first.shape is not None and second.shape is not None and first.rank == second.rank:
        shape = tuple(map(_common, first.shape, second.shape))
    a, b = first.value, second.value
    if a is not None and b is not None and a.shape == b.shape:
        value = size_array(list(map(_common, a.flat, b.flat))).reshape(a.shape)
    axes = first.axes if first.axes == second.axes else None
    element, varies = merge_infos(first.element, second.element), first.varies or second.varies
    return TensorInfo(shape, value, element, axes, first.layout or second.layout, varies)


def same(first: TensorInfo | None, second: TensorInfo | None) -> bool:
    if first is None or second is None:
        return first is second
    key = [(f.shape, f.sizes(), f.axes, f.layout, f.varies) for f in (first, second)]
    return key[0] == key[1] and same(first.element, second.element)


def with_size_symbols(fact: TensorInfo) -> TensorInfo:
    """Give each unknown size a symbol of its own."""
    if fact.shape is None or None not in fact.shape:
        return fact
    return replace(fact, shape=tuple(size or Size.unknown() for size in fact.shape))


def size_array(sizes: Sequence[Size | None]) -> np.ndarray:
    array = np.empty(len(sizes), object)
    array[:] = sizes
    return array


def _common(first: Size | None, second: Size | None) -> Size | None:
    if first is None or second is None or first != second:
        return None
    return first if first.batched else second
