"""What the loop asks of an engine.

An engine decides how a step runs, and nothing about which steps run. Between calls the model's
own variables hold all state, so callbacks and Ctrl-C need nothing from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tfdist.data.batch import Batch, Block
from tfdist.data.limits import Limit
from tfdist.data.source import Source
from tfdist.model.calls import Mode
from tfdist.planning.plan import Plan


class Step(Protocol):
    """One of a model's steps, ready to run."""

    plan: Plan
    # Whether `run` takes blocks of several batches. If not, each block is one batch.
    loops: bool
    # How many programs it has compiled so far.
    compilations: int
    # The ranges that the step's ids and labels must lie in.
    limits: Sequence[Limit]

    def reset_metrics(self) -> None:
        """`model.reset_metrics()`, by the quickest way."""

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        """Run the block's batches `start` to `stop`, or up to the first whose loss is not finite.

        Returns the position reached, and the last batch's logs or predictions, on the host.
        """


class Engine(Protocol):
    def place(self, arrays: Any) -> Any:
        """Move a nest of arrays to the device. May be called from any thread."""

    def can_hold(self, example: Batch) -> bool:
        """Whether a whole table of such arrays can stay on the device, size aside."""

    def prepare(self, mode: Mode, source: Source, prefix: str) -> Step:
        """Build what the model lacks and settle the plan. Raises if it cannot take this data."""

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Join one output's predictions, batch after batch."""
