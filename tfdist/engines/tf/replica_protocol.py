"""What a split step needs from the hardware. All of it is for use inside a `tf.function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import tensorflow as tf

from tfdist.model.forward import Forward

Result = TypeVar("Result")


class Part(NamedTuple):
    """One replica's share of a batch."""

    replica: Any  # its number; a tensor where all replicas run one program
    x: Any
    # Which of its rows belong to the batch, if some are padding.
    real_rows: tf.Tensor | None = None
    # False where the replica has no rows, and `x` only stands in for them. May be a tensor.
    counts: Any = True


class Replicas(Protocol):
    """The graph being traced holds all replicas, or one. Those that it holds are "local"."""

    count: int

    def split(self, x: Any) -> tuple[list[Part], list[Any]]:
        """The local replicas' parts, and every replica's number of real rows."""

    def run(self, function: Callable[[int], Result]) -> list[Result]:
        """`function(i)` on the device of each local replica `i`."""

    def collect(self, local: Sequence[Result]) -> list[Result]:
        """Every replica's nest of tensors. Gradients flow back into the local ones only."""

    def collect_passes(self, local: Sequence[Forward]) -> list[Forward]:
        """`collect`, knowing that outputs have the replicas' rows, and all else has one shape."""

    def join(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """The global batch's rows, from every replica's."""

    def sum(self, function: Callable[[int], tf.Tensor], device: str | None) -> tf.Tensor:
        """The sum over all replicas, on `device`, of what `run` would give."""

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        """Inside `run`: every replica's value, stacked. Gradients flow back to each of them."""
