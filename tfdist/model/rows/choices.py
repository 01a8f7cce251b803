"""How one op runs on the replicas: on rows, on terms of a sum, or whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import SUM, Lane, Layout, Partial, Rows, TensorInfo
from tfdist.model.rows.sizes import Size
from tfdist.model.rows.work import is_product

# Ops that give the sum of their results when given a sum, with the inputs in which they do.
_LINEAR = dict.fromkeys(["AddN", "AddV2", "Sub"], slice(None))
_LINEAR |= dict.fromkeys(["Reshape", "Transpose"], slice(1))
# These make a term larger, or round it later, so they serve only where no exchange is possible.
_LINEAR_IN_LOOPS = _LINEAR | dict.fromkeys(["Cast", "Neg", "Pad", "Squeeze", "Sum"], slice(1))
_LINEAR_IN_LOOPS |= {"ConcatV2": slice(-1), "Pack": slice(None), "StridedSliceGrad": slice(4, 5)}


class Need(Enum):
    """What an op may want of an input in place of a layout."""

    SHAPE = "its shape, from whatever part a replica has"
    NOTHING = "nothing"


@dataclass(eq=False)
class Choice:
    wanted: list[Layout | Need]
    made: list[Layout]
    # Where the op is cut: along which lane, and between how many rows.
    lane: Lane | None = None
    count: Size | None = None
    # The proofs of a loop's or a branch's bodies.
    bodies: list[Any] = field(default_factory=list)

    @property
    def is_split(self) -> bool:
        return any(isinstance(each, Rows | Partial) for each in [*self.wanted, *self.made])


def whole(op: Op) -> Choice:
    return Choice([None] * len(op.inputs), [None] * len(op.outputs))


def on_partial_sums(
    op: Op, given: Sequence[TensorInfo], made: Sequence[TensorInfo], in_loop: bool
) -> Choice | None:
    """Return a choice that defers a sum over replicas past a linear op, as tied weights need."""
    positions = (_LINEAR_IN_LOOPS if in_loop else _LINEAR).get(op.type)
    terms = range(len(given))[positions] if positions else range(0)
    summed = [index for index in terms if given[index].layout == SUM]
    if not summed or any(given[index].layout not in (None, SUM) for index in terms):
        return None
    if op.type == "Cast" and not (
        op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_floating
    ):
        return None
    saves = len(summed) >= min(2, len(terms)) and all(
        given[index].elements == made[0].elements
        and sum(reader.type != "Shape" for reader in op.inputs[index].readers) == 1
        for index in summed
    )
    if not (saves or in_loop):
        return None
    return Choice([SUM if index in terms else None for index in range(len(given))], [SUM])


def on_rows(
    op: Op,
    given: Sequence[TensorInfo],
    made: Sequence[TensorInfo],
    lanes: Sequence[Lane],
    offers: Any,
) -> Choice | None:
    """Cut the op along the rows of an input. `offers` has each input's layout."""
    options: list[Choice] = []
    for index, rows in enumerate(offers):
        if isinstance(rows, Rows):
            found = (lane for lane in lanes if lane.inputs.get(index) == rows.axis)
            options += _cuts(found, given, made, rows.count, rows.outer)

    def gathered(choice: Choice) -> int:
        pairs = zip(given, choice.wanted, strict=True)
        return sum(f.elements for f, to in pairs if isinstance(f.layout, Rows) and f.layout != to)

    return min(options, key=gathered, default=None)


def for_rows(
    given: Sequence[TensorInfo],
    made: Sequence[TensorInfo],
    lanes: Sequence[Lane],
    output: int,
    rows: Rows,
) -> Choice | None:
    """Cut an op that would run whole, so that it makes only these rows of an output."""
    for lane in lanes:
        outer = rows.outer / (lane.scale or 1)
        # With no input to tell them apart, only one stretch of a random draw can be found.
        found = lane.outputs.get(output) == rows.axis and (
            lane.inputs or not lane.scale or outer == 1
        )
        if found and outer == int(outer):
            for choice in _cuts([lane], given, made, rows.count, int(outer)):
                return choice
    return None


def new_rows(op: Op, given: Sequence[TensorInfo], counts: Sequence[Size]) -> list[Rows | None]:
    """Find rows in the whole operands of a product, as in noise or after an unproven op.

    Any axis would give the right result. These are the ones that later ops are likely to keep.
    """
    offers: list[Rows | None] = [None] * len(given)
    for index, fact in enumerate(given if is_product(op) else ()):
        shape = fact.shape if fact.varies and fact.value is None else None
        for axis, size in reversed(list(enumerate(shape or ()))):
            count = next((count for count in counts if size.over(count)), None)
            if size.batched and (count or (size.constant or 0) > 1):
                offers[index] = Rows(axis, count or size)
            elif axis == 0 and size in counts:
                offers[index] = Rows(axis, size.as_batched())
    return offers


def is_cheaper_gathered(op: Op, given: Sequence[TensorInfo], made: Sequence[TensorInfo]) -> bool:
    """Return whether gathering a sparse gradient's rows costs less than summing its whole table."""
    if op.type != "UnsortedSegmentSum" or given[0].shape is None or given[0].rank < 2:
        return False
    joins_dense = any(reader.type == "AddN" for reader in op.outputs[0].readers)
    return not joins_dense and given[0].elements < 2 * made[0].elements


def _cuts(
    lanes: Any, given: Sequence[TensorInfo], made: Sequence[TensorInfo], count: Size, outer: int
) -> Iterator[Choice]:
    for lane in lanes:
        after = outer * (lane.scale or 1)
        if after != int(after):
            continue
        wanted = {index: Rows(axis, count, outer) for index, axis in lane.inputs.items()}
        results = {index: Rows(axis, count, int(after)) for index, axis in lane.outputs.items()}
        if lane.scale and not (_divides(given, wanted) and _divides(made, results)):
            continue
        others = Partial(lane.reduction) if lane.reduction else None
        yield Choice(
            [wanted.get(index) for index in range(len(given))],
            [results.get(index, others) for index in range(len(made))],
            lane,
            count,
        )


def _divides(facts: Sequence[TensorInfo], layouts: dict[int, Rows]) -> bool:
    return all(
        facts[index].shape[rows.axis].over(rows.count * Size(rows.outer))
        for index, rows in layouts.items()
    )
