"""Assigning nodes to devices in a pipeline, whose variables are spread over several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfdist.engines.tf.replicas.nodes import Node, NodeOutput


def place(nodes: Sequence[Node], homes: Mapping[NodeOutput, str], first: str) -> None:
    """Give each node a device: that of its variable, its weight, or else its largest input."""
    nodes = [node for node in nodes if not node.is_constant]
    order = {node: index for index, node in enumerate(nodes)}

    def follow(node: Node, values: Sequence[NodeOutput]) -> None:
        """Put a node with its largest input. In a tie the latest wins: it is the nearest stage."""
        makers = [(value.elements, value.node) for value in values if value.node]
        placed = [(size, order[maker], maker.device) for size, maker in makers if maker.device]
        node.device = node.device or max(placed, default=(0, 0, None))[2]

    for node in nodes:
        node.device = next((homes[value] for value in [*node.writes, *node.reads]), None)
        # One XLA program cannot reach variables on several devices, as an optimizer's `cond` does.
        node.xla &= len({homes[value] for value in [*node.writes, *node.reads]}) < 2
        follow(node, [v for v in node.inputs if v.elements > 1 and not v.is_local])
    # A weight's gradient is computed and summed where the weight is updated.
    for node in reversed(nodes):
        for value in node.inputs:
            if value.elements > 1 and not value.is_rows and value.node in order and value.node:
                value.node.device = value.node.device or node.device
    for node in nodes:
        follow(node, node.inputs)
        node.device = node.device or first
