"""The interface that a strategy implements to run the replicas' program, and its shared parts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import tensorflow as tf

from tfdist.engines.tf.replicas.copies import Copies
from tfdist.engines.tf.replicas.program import Program
from tfdist.engines.tf.replicas.stages import Known
from tfdist.engines.tf.replicas.tracing import Trace
from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.graph import Tensor
from tfdist.model.rows.layouts import Rows


@dataclass(frozen=True)
class Launch:
    """A program with the batch that it is to run on."""

    program: Program
    trace: Trace
    arguments: dict[Tensor, tf.Tensor]
    # The arguments of which this process holds only its own rows.
    own: Collection[Tensor]
    # Of the first replica.
    at: ReplicaPosition
    before_updates: Callable[[], Any] | None

    def position(self, replica: Any) -> ReplicaPosition:
        return replace(self.at, replica=replica)

    def data(self, replica: int) -> Known:
        """Return a replica's inputs, sliced from the batch on the device that holds it."""
        at, known = self.position(replica).whole_replica(), {}
        for value, (tensor, layout) in self.program.sources.items():
            if tensor in self.arguments:
                known[value] = self.arguments[tensor]
                if isinstance(layout, Rows) and tensor not in self.own:
                    known[value] = at.window(layout.count).take(known[value], layout)
        return known

    def captures(self, stand_in: Callable[[tf.Variable], tf.Variable]) -> Known:
        variables, captures = self.trace.variables, self.trace.captures
        return {
            value: stand_in(variables[tensor]).handle if tensor.held else captures[tensor]
            for value, (tensor, _) in self.program.sources.items()
            if tensor in captures
        }


class Replicas(Protocol):
    count: int
    # Whether no replica can run an op for the others.
    apart: bool

    @property
    def copies(self) -> Copies | None:
        """The replicas' copies of the variables, or None if the originals are used."""

    def launch(self, launch: Launch) -> Sequence[tf.Tensor]:
        """Build the program on this process's replicas, and return the first one's results."""

    def exchange_seconds(self, values: int) -> float | None:
        """See `Step.exchange_seconds`."""
