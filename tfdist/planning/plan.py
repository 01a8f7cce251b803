"""The `Plan`: what runs, where and why, and its forecast of memory, time and cost."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from tfdist.hardware.memory import show_bytes
from tfdist.planning.reasons import Listing, Reason
from tfdist.planning.spent import Spent
from tfdist.planning.splitting import Unproven
from tfdist.planning.table import side_by_side

ACROSS_RANKS = ("horovod", "multi_worker")
# The strategies under which no device holds all of the model's state.
POOLED = ("sharded", "pipeline")


class Memory(NamedTuple):
    """The bytes on one device. `activations` covers everything that lasts only part of a step."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        parts = self._asdict().items()
        return ", ".join(f"{name} {show_bytes(size)}" for name, size in parts if size)


class Range(NamedTuple):
    low: float
    high: float

    def times(self, factor: float) -> Range:
        return Range(self.low * factor, self.high * factor)


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A strategy and the devices that it runs on."""

    strategy: str
    backend: str
    replicas: int
    # The devices of this process only.
    devices: tuple[str, ...]
    # Whether a TensorFlow step is lowered, and runs on JAX's mesh.
    bridged: bool = False
    strategy_reasons: tuple[Reason, ...] = ()

    @property
    def ranks(self) -> int:
        """How many processes work together."""
        return self.replicas // len(self.devices)

    @property
    def on_mesh(self) -> bool:
        """Whether XLA's partitioner splits the step."""
        return self.backend == "jax" or self.bridged

    @property
    def reason(self) -> str:
        return ", ".join(map(str, self.strategy_reasons))

    def rows_a_device(self, rows: int) -> int:
        """Return one device's rows of a global batch. In a pipeline, every device sees them all."""
        return rows if self.strategy == "pipeline" else -(-rows // self.replicas)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A run's memory, time and cost. `tfdist.plan` fills it in, with None for what is unknown."""

    machine: str | None = None
    precision: str | None = None
    batch_size: int | None = None
    steps: int | None = None
    # What the fullest device needs, and what it may use.
    memory: Memory | None = None
    # Whether the total memory comes from the compiler, which counts gradients as activations.
    compiled: bool = False
    device_memory: int | None = None
    fits: bool | None = None
    largest_batch: int | None = None
    # Whether the times come from steps that were run. If not, they are an estimate.
    measured: bool = False
    step_seconds: Range | None = None
    seconds: Range | None = None
    kwh: Range | None = None
    cost: Range | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Plan(Forecast, Topology):
    """How a model runs on the hardware, and why: the result of `tfdist.plan`, and `history.plan`.

    The fields from `machine` to `notes` are the forecast, which `tfdist.plan` fills in, with None
    for what it cannot tell. Times, energy and cost are (low, high) ranges.

    Attributes:
        strategy: The strategy's name, such as "single" or "mirrored".
        backend: "tensorflow" or "jax".
        replicas: The number of devices that work, over all processes.
        devices: This process's devices, such as `("GPU:0", "GPU:1")`.
        bridged: Whether a TensorFlow step is compiled to run on a JAX mesh.
        strategy_reasons: The reasons for the strategy. `reason` has them as text.
        xla: Whether XLA compiles the step.
        micro_batch_size: How many rows a device works on at once; None for all that it gets.
        split_share: The share of a step's arithmetic that is split between the devices, from 0 to
            1. None if `tfdist.plan` cannot trace the step.
        unproven: The ops that run on the whole batch because they are not proven to keep rows
            apart, each with its `op` and the layer that is its `owner`.
        step_reasons: The reasons for the other choices. `reason` has them as text.
        spent: After `fit`, the seconds spent on `compile`, `input`, `compute`, `communication` and
            `other`.
        advice: After `fit`, a suggestion for training faster, or None.
        machine: The machine's name.
        precision: The name of the model's main dtype policy, such as "mixed_float16".
        batch_size: The global batch size.
        steps: The number of steps in the whole run.
        memory: The bytes that the fullest device needs for `weights`, `gradients`, `optimizer` and
            `activations`.
        compiled: Whether the total memory comes from XLA's compiler and not from an estimate.
            Gradients then count as activations.
        device_memory: The bytes that one device may use.
        fits: Whether the step fits in that memory.
        largest_batch: About the largest global batch that fits without smaller micro-batches.
        measured: Whether the times come from steps that were run, and not from an estimate.
        step_seconds: The time of one step.
        seconds: The time of the whole run, including compilation.
        kwh: The energy that the devices use.
        cost: The cost of the run, in the currency of `price_per_hour`.
        notes: Caveats and suggestions, such as what would make the model fit.
    """

    xla: bool = False
    # The rows that a device works on at once; None for all that it gets.
    micro_batch_size: int | None = None
    # The share of a step's arithmetic that is split between the devices, from 0 to 1.
    # Only `tfdist.plan` leaves it None, for a step that it cannot trace.
    split_share: float | None = 0.0
    # The ops that run on the whole batch, though the rest of the step is split.
    unproven: tuple[Unproven, ...] = ()
    step_reasons: tuple[Reason, ...] = ()

    # `fit` adds these as it ends.
    spent: Spent | None = field(default=None, compare=False)
    advice: str | None = field(default=None, compare=False)

    @property
    def topology(self) -> Topology:
        """The strategy and its devices, without the rest of the plan."""
        return Topology(**{each.name: getattr(self, each.name) for each in fields(Topology)})

    @property
    def reason(self) -> str:
        """Why these choices were made, as one line of text."""
        return "; ".join([super().reason, *map(str, self.step_reasons)])

    @property
    def bytes_per_device(self) -> int | None:
        """The bytes that the fullest device needs, or None if there is no forecast."""
        return None if self.memory is None else self.memory.total

    def as_dict(self) -> dict[str, Any]:
        """Return the plan as a dict that JSON can hold."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        del values["strategy_reasons"], values["step_reasons"]
        return values | {
            "reason": self.reason,
            "unproven": [each._asdict() for each in self.unproven],
            "memory": None if self.memory is None else self.memory._asdict(),
            "spent": None if self.spent is None else self.spent._asdict(),
            "bytes_per_device": self.bytes_per_device,
        }

    @property
    def headline(self) -> str:
        """The line that `fit` prints: the strategy, devices, backend, XLA and reason."""
        first, last = self.devices[0], self.devices[-1]
        devices = ", ".join(self.devices) if len(self.devices) <= 4 else f"{first} to {last}"
        if self.ranks > 1:
            count, kind = len(self.devices), first.partition(":")[0]
            devices = (
                f"{self.ranks} ranks, {f'{count} {kind}s' if count > 1 else f'one {kind}'} each"
            )
        return (
            f"tfdist: {self.strategy} on {devices} "
            f"({self.backend}, XLA {'on' if self.xla else 'off'}): {self.reason}"
        )

    def __str__(self) -> str:
        lines = [self.headline]
        if Listing(self.unproven).left_out:
            lines.append(f"On the whole batch: {', '.join(map(str, self.unproven))}")
        if self.memory is not None:
            lines += ["", side_by_side([self.as_dict()])]
        lines += filter(None, [self.spent and f"Time: {self.spent}", self.advice])
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Plans(tuple[Plan, ...]):
    """A tuple of plans, one for each machine, that prints as one table."""

    def __str__(self) -> str:
        return side_by_side([plan.as_dict() for plan in self])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
