"""Micro-batches: one device takes several windows in turn, as if it were as many replicas.

Each round's exchanges become a loop that computes their inputs afresh for every window, and joins
them as the replicas would. With a loss that scores each row, a step has one such loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tfdist.engines.tf.replicas.nodes import Node, NodeOutput, ancestors
from tfdist.engines.tf.replicas.schedule import Round
from tfdist.engines.tf.replicas.stages import on_device, run_alone, stages_of
from tfdist.engines.tf.replicas.windows import ReplicaPosition, length


def loop_over_micro_batches(
    rounds: Sequence[Round], results: Sequence[NodeOutput], at_once: int, xla_loops: bool
) -> None:
    """Rewrite the rounds in place. `at_once` micro-batches may be under way, as in a pipeline."""
    nodes = [node for each in rounds for node in each.nodes]
    _make_lists_local(nodes)
    for each in rounds:
        if exchanges := [node for node in each.exchanges if node.inputs[0].is_local]:
            each.nodes.append(_loop(nodes, exchanges, at_once, xla_loops))
    # A local node that is still needed gives a shape, which the first window can tell.
    effects = [node for node in nodes if node.has_effect]
    needed = ancestors([*effects, *(value.node for value in results)])
    for each in rounds:
        each.nodes = [node for node in each.nodes if node in needed]


def _make_lists_local(nodes: Sequence[Node]) -> None:
    """Have each iteration make the empty lists that its loops fill, since none can enter XLA."""
    for node in reversed(nodes):
        for value in node.inputs if node.is_local else ():
            if (
                value.dtype == tf.variant
                and value.node
                and not (value.node.reads or value.node.has_effect)
            ):
                value.node.is_local = True


def _loop(nodes: Sequence[Node], exchanges: Sequence[Node], at_once: int, xla_loops: bool) -> Node:
    terms = [node.inputs[0] for node in exchanges]
    inside = ancestors((value.node for value in terms), lambda node: node.is_local)
    body = [node for node in nodes if node in inside]
    outer = [v for node in body for v in node.inputs if not (v.node in inside or _is_constant(v))]
    outer = list(dict.fromkeys(outer))
    sums = {i: replace(terms[i], node=None) for i, n in enumerate(exchanges) if n.exchange == "sum"}
    xla, ends = any(node.xla for node in body), list(terms)
    for index, total in sums.items():
        ends[index] = replace(total)
        body.append(
            Node(
                _add, [total, terms[index]], [ends[index]], xla=xla, device=exchanges[index].device
            )
        )
    stages = stages_of(body, ends)
    unsized = [terms[index] for index in sums if terms[index].shape is None]

    def build(at: ReplicaPosition, *tensors: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip([*outer, *unsized], tensors, strict=True))

        def start(index: int, term: NodeOutput) -> Any:
            with on_device(exchanges[index].device):
                if index not in sums:
                    return tf.TensorArray(term.dtype, at.micro_batches)
                return (
                    tf.zeros_like(given[term])
                    if term.shape is None
                    else tf.zeros(term.shape, term.dtype)
                )

        def turn(number: tf.Tensor, state: list[Any]) -> tuple[tf.Tensor, list[Any]]:
            known = {value: given[value] for value in outer}
            known |= {total: state[index] for index, total in sums.items()}
            made = run_alone(stages, known, replace(at, micro_batch=number), ends)
            for index in sums:
                made[index].set_shape(state[index].shape)
            return number + 1, [
                tensor if index in sums else state[index].write(number, tensor)
                for index, tensor in enumerate(made)
            ]

        _, state = tf.while_loop(
            lambda number, _: number < at.micro_batches,
            turn,
            (tf.constant(0), [start(*each) for each in enumerate(terms)]),
            parallel_iterations=at_once,
        )
        return [each if i in sums else _stacked(each, at) for i, each in enumerate(state)]

    joined = [replace(term, node=None) for term in terms]
    for node, value in zip(exchanges, joined, strict=True):
        node.inputs = [value]
    is_one_program = xla_loops and len(stages) == 1 and xla
    return Node(build, [*outer, *unsized], joined, xla=is_one_program, device=body[0].device)


def _is_constant(value: NodeOutput) -> bool:
    return value.node is not None and value.node.is_constant


def _add(at: ReplicaPosition, total: tf.Tensor, term: tf.Tensor) -> list[tf.Tensor]:
    return [total + term]


def _stacked(parts: tf.TensorArray, at: ReplicaPosition) -> tf.Tensor:
    """Concatenate the micro-batches' parts, each of which has a first axis of size 1."""
    stacked = parts.stack()
    return tf.reshape(
        stacked, [at.micro_batches, *(length(stacked, a) for a in range(2, stacked.shape.rank))]
    )
