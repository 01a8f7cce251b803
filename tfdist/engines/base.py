"""The interfaces between the training loop and an engine.

An engine reports facts about a step and builds what a plan says. It makes no choices: where a step
cannot run as planned it raises `OutOfMemory` or `XlaRefused`, and is given another plan.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tfdist.data.batch import Batch, Block, Wants
from tfdist.data.limits import Limit
from tfdist.data.source import Source
from tfdist.model.calls import Mode
from tfdist.planning.facts import StepTraits
from tfdist.planning.plan import Plan, Topology
from tfdist.planning.splitting import SplitFacts


class Workload(NamedTuple):
    """A train, test or predict step, and the data that it is to run on."""

    mode: Mode
    source: Source
    # "validation " or "", for messages about the data.
    prefix: str


class Step(Protocol):
    """A model's train, test or predict step, ready to run."""

    # The plan that it was built for.
    plan: Plan
    # Whether `run` takes blocks of several batches. If not, each block is one batch.
    loops: bool
    # The ranges that the step's ids and labels must lie in.
    limits: Sequence[Limit]
    # How many programs it has compiled so far.
    compilations: int
    wants: Wants = "whole"
    # Variables that it changes and the model does not list, such as Keras's global seed.
    extra_variables: Mapping[str, Any] = {}

    def exchanges(self) -> int:
        """Return how many exchanges with other ranks this process has begun, or 0 if unknown."""
        return 0

    def exchange_seconds(self, values: int) -> float | None:
        """Return the time to sum `values` gradient values, or None. All ranks must call this."""
        return None if self.plan.replicas > 1 else 0.0

    def reset_metrics(self) -> None:
        """Do what `model.reset_metrics()` does, in the quickest way."""

    def run(self, block: Block, start: int, stop: int, halt_on_nan: bool) -> tuple[int, Any]:
        """Run the block's batches `start` to `stop`, or up to the first whose loss is not finite.

        Returns the position reached, and the last batch's logs or predictions, on the host.

        Raises:
            OutOfMemory: If a device has no room for the step.
            XlaRefused: If XLA cannot compile it, and it could run without.
        """

    def release(self, together: bool = True) -> None:
        """Leave all state in the model's own variables, to be read or changed until `run`.

        State that only other ranks hold is fetched only if all ranks call this `together`.
        """

    def sync_for_reading(self) -> None:
        """Release the state between two batches, for a callback that may not change it."""
        self.release()

    def outdated(self) -> bool:
        """Return whether a call made inside a callback has moved this step's variables."""
        return False


class Engine(Protocol):
    # The strategy's name; or the topology of a strategy object that the model must run under.
    requested: str | Topology

    def inspect(self, workload: Workload) -> StepTraits:
        """Trace the step without running it, and build what the model and its optimizer lack.

        Raises:
            TfdistError: If the model cannot take this data, or the device cannot run the step.
        """

    def split_facts(self, workload: Workload, replicas: int) -> SplitFacts:
        """Analyse which of an inspected step's ops keep rows apart. It may take seconds."""

    def build(self, workload: Workload, plan: Plan) -> Step:
        """Allocate an inspected step's variables where the plan wants them, and return the step.

        Within a call, `loops`, `limits` and `wants` must be the same for every plan of a workload.
        """

    def repair(self) -> None:
        """Fix the model settings that the engine warned of when it was created."""

    def place(self, topology: Topology, arrays: Any, row_axis: int | None = None) -> Any:
        """Put arrays where a step on these devices reads them. May be called from any thread."""

    def can_hold(self, example: Batch) -> bool:
        """Return whether a whole dataset of such arrays can stay on the device, size aside."""

    def concatenate(self, parts: Sequence[Any]) -> Any:
        """Join one output's predictions, batch after batch."""
