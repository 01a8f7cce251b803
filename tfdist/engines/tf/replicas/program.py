"""The program that every replica runs: the one-device step, cut by its proof into rounds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from tfdist.engines.tf.replicas import homes
from tfdist.engines.tf.replicas.lowering import Lowering, Target
from tfdist.engines.tf.replicas.micro_batches import loop_over_micro_batches
from tfdist.engines.tf.replicas.nodes import Node, ancestors
from tfdist.engines.tf.replicas.schedule import fuse_exchanges, rounds_of, sent_bytes
from tfdist.engines.tf.replicas.stages import Known, Stage, fetch, on_device, stages_of
from tfdist.engines.tf.replicas.tracing import Trace
from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.graph import Tensor
from tfdist.model.rows.proof import Proof


class Link(Protocol):
    """How replicas exchange flat buffers. Each list has one for every replica in this graph."""

    def sum(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]: ...

    def concat(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]: ...


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """How the nodes are laid out in space and time."""

    target: Target
    in_micro_batches: bool = False
    xla_loops: bool = True
    # The devices of a pipeline's stages, where the variables lie and have no copies.
    pipeline: Sequence[str] = ()
    # A tensor with this many values is not worth copying into a buffer with others.
    alone: int | None = None
    float16_gradients: bool = False


class Program:
    def __init__(
        self, trace: Trace, proof: Proof, arrangement: Arrangement, whole_inputs: Collection[Tensor]
    ) -> None:
        target, pipeline = arrangement.target, arrangement.pipeline
        lowered = Lowering(proof, target, whole_inputs)
        self.sources, self._results = lowered.sources, lowered.results
        variables = {v: trace.variables[t] for v, (t, _) in self.sources.items() if t.held}
        self._trained = {value for value, variable in variables.items() if variable.trainable}
        self.variables = list(variables.values())
        written = {value for node in lowered.nodes for value in node.writes}
        self.written = [variable for value, variable in variables.items() if value in written]
        if pipeline:
            lying = {value: variable.device for value, variable in variables.items()}
            homes.place(lowered.nodes, lying, pipeline[0])
        rounds = rounds_of(lowered.nodes, self._results, arrangement.in_micro_batches)
        self.sent_bytes, self.exchanges = sent_bytes(rounds), len(rounds) - 1
        halved = self._gradient_sums(lowered) if arrangement.float16_gradients else ()
        if arrangement.in_micro_batches:
            at_once = len(pipeline) or 1
            loop_over_micro_batches(rounds, self._results, at_once, arrangement.xla_loops)
        if target.replicas > 1:
            fuse_exchanges(rounds, arrangement.alone, halved, target.xla)
        self._rounds: list[tuple[list[Stage], list[Node]]] = []
        read_later = set(self._results)
        for each in reversed(rounds):
            read_later.update(node.inputs[0] for node in each.exchanges)
            self._rounds.insert(0, (stages_of(each.nodes, read_later), each.exchanges))
            read_later.update(value for node in each.nodes for value in node.inputs)

    def build(
        self,
        replicas: Sequence[tuple[ReplicaPosition, str | None, Known]],
        link: Link,
        before_updates: Callable[[], Any] | None = None,
    ) -> list[tf.Tensor]:
        """Build the step for each replica in this graph, and return the first one's results.

        Each has a position, a device and its tensors for `sources`. `before_updates` builds an op
        that runs after the exchanges that come before the first change to a weight.
        """
        arrived: list[tf.Tensor] = []
        gate: list[tf.Operation] = []
        for stages, exchanges in self._rounds:
            writes = (value for stage in stages for node in stage.nodes for value in node.writes)
            if before_updates and not gate and not self._trained.isdisjoint(writes):
                with tf.control_dependencies(arrived):
                    gate.append(before_updates())
            for stage in stages:
                first = stage.nodes[0]
                shared = bool(first.device or first.runs_once)
                for at, device, known in replicas[:1] if shared else replicas:
                    with on_device(first.device or device), tf.control_dependencies(gate):
                        made = stage.build(known, at)
                    for _, _, each in replicas if shared else [(at, device, known)]:
                        each.update(made)
            for node in exchanges:
                buffers = [fetch(node.inputs[0], at, {}, known) for at, _, known in replicas]
                joined = _exchange(node, buffers, replicas[0][0].replicas, link)
                for (_, _, known), tensor in zip(replicas, joined, strict=True):
                    known[node.outputs[0]] = tensor
                arrived += joined
        at, _, known = replicas[0]
        return [fetch(value, at, {}, known) for value in self._results]

    def _gradient_sums(self, lowered: Lowering) -> set[Node]:
        """Return the sums that go into an update of a weight, and not back into the rows."""
        updates = [node for node in lowered.nodes if not self._trained.isdisjoint(node.writes)]
        feeding = ancestors(updates, lambda node: not node.is_local)
        return {node for node in feeding if node.exchange == "sum"}


def _exchange(node: Node, buffers: list[tf.Tensor], replicas: int, link: Link) -> list[tf.Tensor]:
    if replicas == 1:
        return buffers
    return link.sum(buffers) if node.exchange == "sum" else link.concat(buffers)
