"""The table of rules, and the terms in which a rule describes its op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

from tfdist.model.rows.layouts import Lane, OpSplits, TensorInfo
from tfdist.model.rows.sizes import ONE, Size
from tfdist.model.rows.values import broadcast_size, is_never_one

# Takes the op and what is known of its inputs, all of which have a known rank.
Rule = Callable[..., OpSplits | None]
RULES: dict[str, Rule] = {}

Labels = Sequence[Hashable | None]


def rule(types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def labelled(
    given: Sequence[TensorInfo],
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    reduction: str | None = None,
    broadcasts: Collection[Hashable] = (),
    mixed: Collection[Hashable] = (),
) -> OpSplits:
    """Describe an op as einsum does: axes with one label are one lane, and None is no lane.

    `broadcasts` are the labels on which a size of 1 stretches. `mixed` ones give only sizes.
    """
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for index, labels in enumerate(inputs):
        for axis, label in enumerate(labels):
            if label is not None:
                places.setdefault(label, []).append((index, axis))
    lanes, sizes = [], {}
    for label, found in places.items():
        each = [given[index].shape[axis] for index, axis in found]
        sure = label not in mixed and len(dict(found)) == len(found)
        if label in broadcasts:
            sizes[label] = broadcast_size(each)
            found = [place for place, size in zip(found, each, strict=True) if size != ONE]
            stretched = [size for size in each if size != ONE]
            sure = sure and (len(set(stretched)) == 1 or all(map(is_never_one, stretched)))
        else:
            sizes[label] = max(each, key=lambda size: (size.batched, not size.symbols))
        made = {i: list(labels).index(label) for i, labels in enumerate(outputs) if label in labels}
        repeated = any(list(labels).count(label) > 1 for labels in outputs)
        if sure and found and not repeated and (len(made) == len(outputs) or reduction):
            lanes.append(Lane(dict(found), made, reduction, linear=[found[0][0]]))
    return OpSplits(lanes, [[sizes.get(label) for label in labels] for labels in outputs])


def from_end(fact: TensorInfo, skipped: int = 0) -> list[Hashable]:
    return list(range(skipped - fact.rank, 0))


def constant_axes(argument: TensorInfo, rank: int) -> list[int] | None:
    axes = argument.integers()
    return None if axes is None else [axis % max(rank, 1) for axis in axes]


def dimensions(argument: TensorInfo) -> list[Size | None] | None:
    """Return the entries of a shape argument, where at least their number is known."""
    count = argument.shape[0].constant if argument.rank == 1 else None
    return argument.sizes() or (None if count is None else [None] * count)
