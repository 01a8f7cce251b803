"""Building nodes into a graph, in stages that each lie on one device and are compiled or not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import tensorflow as tf

from tfdist.engines.tf.replicas.nodes import Node, NodeOutput
from tfdist.engines.tf.replicas.windows import ReplicaPosition

Known = dict[NodeOutput, Any]


class Stage(NamedTuple):
    nodes: list[Node]
    # The values that it makes and later stages read.
    outputs: list[NodeOutput]

    def build(self, known: Known, at: ReplicaPosition) -> Known:
        """Return the outputs' tensors."""

        def stage() -> list[Any]:
            made: Known = {}
            for node in self.nodes:
                assert node.build is not None
                inputs = [fetch(value, at, made, known) for value in node.inputs]
                made.update(zip(node.outputs, node.build(at, *inputs), strict=True))
            return [made[value] for value in self.outputs]

        build = (
            tf.function(stage, autograph=False, jit_compile=True) if self.nodes[0].xla else stage
        )
        return dict(zip(self.outputs, build(), strict=True))


def fetch(value: NodeOutput, at: ReplicaPosition, made: Known, known: Known) -> Any:
    node = value.node
    if value not in made and node and node.is_constant and node.build:
        made.update(zip(node.outputs, node.build(at), strict=True))
    return made[value] if value in made else known[value]


def stages_of(nodes: Sequence[Node], read_later: Iterable[NodeOutput]) -> list[Stage]:
    """Group nodes that are in order, and have no exchange among them, into few stages."""
    nodes, later = [node for node in nodes if not node.is_constant], set(read_later)
    while True:
        stages, needed, opened = [], set(later), False
        for group in reversed(_groups(nodes)):
            made = [value for node in group for value in node.outputs]
            stages.append(Stage(group, [value for value in made if value in needed]))
            taken = {value for node in group for value in node.inputs}.difference(made)
            needed |= taken
            # No list of tensors can enter or leave an XLA program.
            lists = {v for v in [*taken, *stages[-1].outputs] if v.dtype == tf.variant}
            for node in group if group[0].xla else ():
                if not lists.isdisjoint([*node.inputs, *node.outputs]):
                    node.xla, opened = False, True
        if not opened:
            return stages[::-1]


def run_alone(
    stages: Sequence[Stage], known: Known, at: ReplicaPosition, results: Sequence[NodeOutput]
) -> list[tf.Tensor]:
    """Build one replica's stages."""
    for stage in stages:
        with on_device(stage.nodes[0].device):
            known.update(stage.build(known, at))
    return [fetch(value, at, {}, known) for value in results]


def on_device(device: str | None) -> Any:
    return tf.device(device) if device else nullcontext()


def _groups(nodes: list[Node]) -> list[list[Node]]:
    """Group nodes by kind: take the first, with all of its kind that wait for no other kind."""

    def kind(node: Node) -> tuple[Any, ...]:
        return node.device, node.xla, node.runs_once

    groups: list[list[Node]] = []
    while nodes:
        first = nodes[0]
        if not groups:  # what can run before XLA's stage does, so as not to cut that in two
            waiting = set(nodes)
            first = next((n for n in nodes if not n.xla and waiting.isdisjoint(n.before())), first)
        taken: list[Node] = []
        left: dict[Node, None] = {}
        for node in nodes:
            if kind(node) == kind(first) and left.keys().isdisjoint(node.before()):
                taken.append(node)
            else:
                left[node] = None
        groups.append(taken)
        nodes = list(left)
    return groups
