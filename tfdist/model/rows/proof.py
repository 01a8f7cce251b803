"""The proof of a split: for each op of the one-device step, the part that a replica computes.

A forward pass follows the rows from the batch through each op's rule. A backward pass then asks
of each op only what its readers need. Wherever a reader wants another layout than its producer
makes, the replicas exchange the tensor, so the result is the one-device step's in every case.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tfdist.model.rows import choices
from tfdist.model.rows.choices import Choice, Need
from tfdist.model.rows.graph import Graph, Op, Tensor
from tfdist.model.rows.inference import MEASURES, infer, merged
from tfdist.model.rows.layouts import (
    SUM,
    Lane,
    Layout,
    Partial,
    Rows,
    TensorInfo,
    merge_infos,
    same,
    with_size_symbols,
)
from tfdist.model.rows.sizes import Size
from tfdist.model.rows.work import is_product


@dataclass(eq=False)
class Proof:
    graph: Graph
    facts: dict[Tensor, TensorInfo]
    # For each op that has to run.
    choices: dict[Op, Choice] = field(default_factory=dict)
    # The ops that were given rows and cannot be cut along them. A loop maps to the op inside it
    # that is to blame.
    unproven: dict[Op, Op] = field(default_factory=dict)
    # The layouts in which the graph gives its outputs.
    results: Sequence[Layout | Need] = ()

    def made(self, tensor: Tensor) -> Layout:
        if tensor.op is None:
            return self.facts[tensor].layout
        return self.choices[tensor.op].made[tensor.op.outputs.index(tensor)]


def prove(graph: Graph, inputs: Sequence[TensorInfo]) -> Proof:
    """Return the proof of a graph's split, with whole outputs. `inputs` say which come as rows."""
    counts = [fact.layout.count for fact in inputs if isinstance(fact.layout, Rows)]
    kept_whole: set[Op] = set()
    while True:
        analysis = _Analysis(graph, inputs, counts, kept_whole, in_loop=False)
        stuck = analysis.propagate([None] * len(graph.outputs))
        if not stuck:
            return analysis.proof
        kept_whole |= _joined_by_lists([tensor for tensor, _ in stuck])


def can_exchange(tensor: Tensor) -> bool:
    op, dtype = tensor.op, tensor.dtype
    if op is not None and op.type == "CudnnRNNV3" and tensor in op.outputs[3:]:
        return False
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


def loop_carried_indices(loop: Op) -> list[int]:
    """Return the positions of the values that a loop's body replaces."""
    body = loop.bodies[1]
    return [index for index, given in enumerate(body.inputs) if body.outputs[index] is not given]


class _Analysis:
    """The forward and backward passes of the proof, over one graph.

    With no `counts` of rows, nothing is split. Inside a loop or branch, nothing is exchanged.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[TensorInfo],
        counts: Sequence[Size],
        kept_whole: set[Op],
        in_loop: bool,
    ) -> None:
        self._counts, self._kept_whole, self._in_loop = counts, kept_whole, in_loop
        self.proof = Proof(
            graph, dict(zip(graph.inputs, map(with_size_symbols, inputs), strict=True))
        )
        self._lanes: dict[Op, Sequence[Lane]] = {}
        weight_shapes = {tensor.held.shape for tensor in graph.inputs if tensor.held}
        for op in graph.ops:
            given = self._facts(op.inputs)
            choice, made = self._with_bodies(op, given) if op.bodies else self._plain(op, given)
            self.proof.choices[op] = choice
            for tensor, fact, layout in zip(op.outputs, made, choice.made, strict=True):
                # A weight's gradient has no rows, though one of its sizes may be the batch's.
                if op.type == "NeededWhole" or (layout == SUM and tensor.shape in weight_shapes):
                    fact = replace(fact, varies=any(s.batched for s in fact.shape or ()))
                self.proof.facts[tensor] = _laid_out(fact, layout)

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._facts(self.proof.graph.outputs)

    def propagate(self, results: Sequence[Layout | Need]) -> list[tuple[Tensor, Op | None]]:
        """Run the backward pass. Return each tensor that cannot be had as a reader wants it."""
        proof, stuck = self.proof, []
        proof.results = results
        needs: dict[Tensor, dict[Layout | Need, Op | None]] = {}

        def note(
            tensors: Sequence[Tensor], layouts: Sequence[Layout | Need], by: Op | None
        ) -> None:
            for tensor, layout in zip(tensors, layouts, strict=True):
                if layout is not Need.NOTHING:
                    needs.setdefault(tensor, {})[layout] = by

        note(proof.graph.outputs, results, None)
        for op in reversed(proof.graph.ops):
            if not op.has_effect and needs.keys().isdisjoint(op.outputs):
                del proof.choices[op]
                proof.unproven.pop(op, None)
                continue
            if op.is_pure and not op.bodies and self._may_split(op):
                proof.choices[op] = self._for_readers(op, needs) or proof.choices[op]
            note(op.inputs, proof.choices[op].wanted, op)
        for tensor, wanted in needs.items():
            made = proof.made(tensor)
            if not can_exchange(tensor) or (made and self._in_loop):
                stuck += [(tensor, by) for to, by in wanted.items() if to not in (made, Need.SHAPE)]
        return stuck

    def _facts(self, tensors: Sequence[Tensor]) -> list[TensorInfo]:
        return [self.proof.facts[tensor] for tensor in tensors]

    def _may_split(self, op: Op) -> bool:
        return bool(self._counts) and op.is_pure and op not in self._kept_whole

    def _plain(self, op: Op, given: list[TensorInfo]) -> tuple[Choice, list[TensorInfo]]:
        made, lanes = infer(op, given)
        if op.is_pure and made and all(fact.is_known for fact in made):
            return Choice([Need.NOTHING] * len(given), [None] * len(made)), made
        if op.type in MEASURES:
            return Choice([Need.SHAPE] * len(given), [None] * len(made)), made
        layouts = [fact.layout for fact in given]
        choice, has_rows = None, any(isinstance(layout, Rows) for layout in layouts)
        if not self._in_loop and choices.is_cheaper_gathered(op, given, made):
            return choices.whole(op), made
        if self._may_split(op):
            self._lanes[op] = lanes
            offers = layouts if has_rows else choices.new_rows(op, given, self._counts)
            choice = choices.on_rows(op, given, made, lanes, offers)
            choice = choice or choices.on_partial_sums(op, given, made, self._in_loop)
        choice = choice or choices.whole(op)
        pairs = zip(layouts, choice.wanted, strict=True)
        # A variable is whole on every replica, so rows that are written to one are always gathered.
        only_updates = op.writes and not op.unrepeatable
        if not only_updates and any(isinstance(has, Rows) and has != to for has, to in pairs):
            self.proof.unproven[op] = op
        return choice, made

    def _for_readers(
        self, op: Op, needs: dict[Tensor, dict[Layout | Need, Op | None]]
    ) -> Choice | None:
        """Return a choice that makes just what the op's readers want, if they agree on it."""
        choice, given, made = (
            self.proof.choices[op],
            self._facts(op.inputs),
            self._facts(op.outputs),
        )
        asked = [
            (index, layout, by)
            for index, tensor in enumerate(op.outputs)
            for layout, by in needs.get(tensor, {}).items()
            if layout is not Need.SHAPE
        ]
        layouts = {layout for _, layout, _ in asked}
        if len(layouts) != 1 or op not in self._lanes:
            return None
        (layout,), output = layouts, asked[0][0]
        if isinstance(layout, Rows) and not choice.is_split:
            cut = choices.for_rows(given, made, self._lanes[op], output, layout)
            return cut if cut and all(cut.made[index] == layout for index, *_ in asked) else None
        if layout is None and choice.lane and all(isinstance(each, Rows) for each in choice.made):
            # Gather before a cheap op and not after, where one gather may serve several readers.
            rows = {
                t: f for t, f in zip(op.inputs, given, strict=True) if isinstance(f.layout, Rows)
            }
            no_larger = sum(fact.elements for fact in rows.values()) <= made[output].elements
            is_cheap = no_larger and not is_product(op) and all(map(can_exchange, rows))
            if is_cheap and all(by for *_, by in asked):
                return choices.whole(op)
        return None

    def _with_bodies(self, op: Op, given: list[TensorInfo]) -> tuple[Choice, list[TensorInfo]]:
        attempt = self._loop if op.type == "While" else self._branches
        blocker: Op | None = op
        if self._may_split(op):
            choice, made, blocker = attempt(op, given, self._counts)
            if blocker is None:
                return choice, made
        inside = (each for body in op.bodies for each in body.all_ops())
        only_updates = op.writes and not any(is_product(i) or i.type == "Moments" for i in inside)
        if blocker and not only_updates and any(isinstance(fact.layout, Rows) for fact in given):
            self.proof.unproven[op] = blocker
        return attempt(op, [replace(fact, layout=None) for fact in given], ())[:2]

    def _loop(
        self, op: Op, given: list[TensorInfo], counts: Sequence[Size]
    ) -> tuple[Choice, list[TensorInfo], Op | None]:
        """Analyse a while loop, widening the facts of its state until they reach a fixed point."""
        moving = loop_carried_indices(op)
        state = [fact if index in moving else _summed(fact) for index, fact in enumerate(given)]
        while True:
            body = _Analysis(op.bodies[1], state, counts, set(), in_loop=True)
            joined = [
                merge_infos(*pair) or pair[0] for pair in zip(state, body.outputs, strict=True)
            ]
            if all(map(same, state, joined)):
                break
            state = joined
        test = _Analysis(op.bodies[0], state, counts, set(), in_loop=True)
        layouts = [fact.layout for fact in state]
        results = [layout if i in moving else Need.NOTHING for i, layout in enumerate(layouts)]
        stuck = body.propagate(results) + test.propagate([None])
        read = [
            i in moving or any(b.inputs[i].readers for b in op.bodies) for i in range(len(state))
        ]
        wanted = [to if used else Need.NOTHING for to, used in zip(layouts, read, strict=True)]
        choice = Choice(wanted, layouts, bodies=[test.proof, body.proof])
        return choice, _leaving(op, state), _blocker(op, stuck, [given, body.outputs], layouts)

    def _branches(
        self, op: Op, given: list[TensorInfo], counts: Sequence[Size]
    ) -> tuple[Choice, list[TensorInfo], Op | None]:
        state = list(map(_summed, given[1:]))
        branches = [_Analysis(body, state, counts, set(), in_loop=True) for body in op.bodies]
        ends = [branch.outputs for branch in branches]
        joined = [merge_infos(*pair) or pair[0] for pair in zip(*ends, strict=True)]
        layouts = [fact.layout for fact in joined]
        stuck = [each for branch in branches for each in branch.propagate(layouts)]
        wanted: list[Layout | Need] = [None, *(fact.layout for fact in state)]
        choice = Choice(wanted, layouts, bodies=[branch.proof for branch in branches])
        return choice, _leaving(op, joined), _blocker(op, stuck, ends, layouts)


def _laid_out(fact: TensorInfo, layout: Layout) -> TensorInfo:
    if layout is None and fact.layout is None:
        return fact
    shape = fact.shape
    if isinstance(layout, Rows) and shape and layout.axis < len(shape):
        shape = (*shape[: layout.axis], shape[layout.axis].as_batched(), *shape[layout.axis + 1 :])
    return replace(fact, shape=shape, layout=layout)


def _summed(fact: TensorInfo) -> TensorInfo:
    return replace(fact, layout=None) if isinstance(fact.layout, Partial) else fact


def _leaving(op: Op, facts: Sequence[TensorInfo]) -> list[TensorInfo]:
    pairs = zip(op.outputs, facts, strict=True)
    return [
        with_size_symbols(replace(fact, shape=merged(tensor, fact.shape))) for tensor, fact in pairs
    ]


def _blocker(
    op: Op,
    stuck: Sequence[tuple[Tensor, Op | None]],
    sources: Sequence[Sequence[TensorInfo]],
    layouts: Sequence[Layout],
) -> Op | None:
    """Return what keeps a loop or branch from being cut. `sources` are joined into its outputs."""
    if stuck:
        tensor, reader = stuck[-1]
        return tensor.op if tensor.op and not isinstance(reader, Op) else reader or op
    for tensor, layout, *facts in zip(op.outputs, layouts, *sources, strict=True):
        if isinstance(layout, Partial) and layout != SUM:
            return op
        # A whole value is cut to match only if it has as many rows. A list is made to match.
        is_cut = isinstance(layout, Rows) and tensor.dtype != tf.variant
        if is_cut and not all(_has_rows(fact, layout) for fact in facts):
            return op
    return None


def _has_rows(fact: TensorInfo, rows: Any) -> bool:
    size = fact.shape[rows.axis] if fact.shape and rows.axis < fact.rank else None
    return fact.layout == rows or bool(size and size.over(rows.count * Size(rows.outer)))


def _joined_by_lists(tensors: list[Tensor]) -> set[Op]:
    """Return the ops that these tensors link, directly or by others that cannot be exchanged."""
    ops: set[Op] = set()
    while tensors:
        tensor = tensors.pop()
        for op in {tensor.op, *tensor.readers} - ops:
            if op is not None:
                ops.add(op)
                around = [*op.inputs, *op.outputs]
                tensors += [t for t in around if not can_exchange(t) and t.dtype != tf.resource]
    return ops
