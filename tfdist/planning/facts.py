"""The inputs of `decide` besides the hardware: facts about a step, and the user's request."""

from __future__ import annotations

from dataclasses import dataclass

from tfdist.planning.memory import Footprint
from tfdist.planning.plan import Topology
from tfdist.planning.reasons import Reason
from tfdist.planning.splitting import SplitFacts


@dataclass(frozen=True, kw_only=True)
class StepTraits:
    """What an engine finds by tracing one of a model's steps."""

    # Why the step runs op by op, with no graph to split or compile.
    eager: Reason | None = None
    # Why XLA must not compile a step that does have a graph.
    xla_obstacle: Reason | None = None
    convolutions: bool = False
    # Whether a gradient may pass through a max or a min over an axis.
    extremes: bool = False
    # Whether it has assertions or checks of ranges, which XLA would drop.
    checks_data: bool = False
    draws_random: bool = False
    # The layers that XLA cannot compile, and that only prepare the batch.
    host_layers: tuple[str, ...] = ()
    # "sharded" or "pipeline", if an earlier call has left the model's variables split so.
    split_by: str | None = None


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that is known of a step. The costly facts stay None unless the decision needs them."""

    # "train", "test" or "predict".
    mode: str = "train"
    # The global batch size.
    rows: int
    footprint: Footprint
    # An upper bound on one device's memory for the whole batch. If it fits, no profile is needed.
    high_memory_estimate: float = float("inf")
    traits: StepTraits = StepTraits()
    half_precision: bool = False
    # The name of a BatchNormalization layer that takes its statistics from the batch.
    batch_norm: str | None = None

    # Why profiling failed, if it was tried.
    profile_obstacle: Reason | None = None
    split: SplitFacts | None = None

    # Learnt by running the step: how many rows at once ran out of memory, and whether XLA failed.
    ran_out_at: int | None = None
    xla_refused: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    # A name, or the topology of a strategy object that was passed or that the model was built in.
    strategy: str | Topology = "auto"
    # None for "auto".
    micro_batch_size: int | None = None
    # The steps of a call of one epoch that keeps no checkpoints; None for any other call.
    steps: int | None = None
    # The topology of an earlier plan in the same call, by which data and variables are laid out.
    keep: Topology | None = None

    @property
    def leaves_choice(self) -> bool:
        """Whether `decide` may take fewer devices, or split the model."""
        return self.strategy == "auto" and self.keep is None
