"""What the analysis of a step's graph has found about splitting its batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Unproven(NamedTuple):
    """An op that is not proven to keep rows apart, and so runs on the whole batch."""

    # As in 'layer "experts" (Experts)'.
    owner: str
    op: str

    def __str__(self) -> str:
        return f"{self.op} in {self.owner}"


@dataclass(frozen=True, kw_only=True)
class SplitFacts:
    # The step's arithmetic on one global batch, in floating-point operations.
    work: float
    # The part of that work which is proven to split by rows, from 0 to 1.
    share: float
    # The bytes that each replica contributes to sums and gathers in a step.
    sent_bytes: int = 0
    # How many times in a step the replicas must wait for one another.
    exchanges: int = 0
    # The bytes for each row of the batch that are gathered, and so whole on every replica.
    gathered_row_bytes: float = 0
    # In the order of the graph, one for each owner.
    unproven: tuple[Unproven, ...] = ()
