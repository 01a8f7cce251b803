"""A replica's program: nodes that each build a few TensorFlow ops, and the values between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import tensorflow as tf

from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.layouts import Layout, Partial, Rows, TensorInfo


@dataclass(eq=False, slots=True)
class NodeOutput:
    dtype: tf.DType
    # An estimate, for one replica.
    elements: int = 1
    # If it is the same on every replica and known before the step runs.
    shape: tuple[int, ...] | None = None
    is_rows: bool = False
    node: Node | None = None

    @property
    def is_local(self) -> bool:
        return self.node is not None and self.node.is_local


@dataclass(eq=False)
class Node:
    # Takes a `ReplicaPosition` and the inputs' tensors. An exchange has none.
    build: Callable[..., Sequence[Any]] | None
    inputs: list[NodeOutput]
    outputs: list[NodeOutput]
    # How it joins one input over the replicas: by adding, or along the first axis.
    exchange: Literal["sum", "concat"] | None = None
    # Whether it works on a window's rows, or on something computed from them with no exchange.
    is_local: bool = False
    # A constant is built anew wherever it is read.
    is_constant: bool = False
    reads: Sequence[NodeOutput] = ()
    writes: Sequence[NodeOutput] = ()
    # Whether it has an effect other than on variables. Such nodes keep their order.
    is_ordered: bool = False
    # Whether one replica in a process runs it for all.
    runs_once: bool = False
    xla: bool = False
    # Where it runs once for all replicas. With None, each runs it on its own device.
    device: str | None = None
    # The nodes that must come first, beside those that make its inputs.
    after: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    @property
    def has_effect(self) -> bool:
        return self.is_ordered or bool(self.writes)

    def before(self) -> list[Node]:
        makers = (value.node for value in self.inputs)
        return [node for node in makers if node and not node.is_constant] + self.after


def ancestors(
    nodes: Iterable[Node | None], follows: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """Return these nodes and all that come before them, as far back as `follows` holds."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node and node not in found and not node.is_constant and follows(node):
            found.add(node)
            pending += node.before()
    return found


def part_shape(at: ReplicaPosition, fact: TensorInfo, layout: Layout) -> list[int | None] | None:
    """Return as much of a part's shape as is known before the step runs."""
    if fact.shape is None or layout == Partial("Moments"):
        return None
    shape = [size.constant for size in fact.shape]
    if isinstance(layout, Rows) and layout.axis < len(shape):
        size, count = shape[layout.axis], layout.count.constant
        static = size is not None and count and isinstance(at.micro_batches, int)
        shape[layout.axis] = size // count * at.window(layout.count).width if static else None
    return shape
