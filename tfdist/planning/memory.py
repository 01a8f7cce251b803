"""Estimating each device's memory under each strategy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tfdist.hardware.description import is_cpu, kind_of
from tfdist.planning.dataflow import Profile
from tfdist.planning.layouts import Array, shard_shape, stages
from tfdist.planning.plan import Memory, Topology
from tfdist.planning.splitting import SplitFacts

# Cutting a large model takes a second, and each remedy that is tried asks again.
_cut_into_stages = functools.lru_cache(maxsize=32)(stages)
# With this many micro-batches per stage, a pipeline's devices idle for under a fifth of the time.
_MICRO_BATCHES_A_STAGE = 4


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes that determine a step's memory and time. With no `profile`, only the variables'."""

    weights: tuple[Array, ...]
    optimizer: tuple[Array, ...] = ()
    profile: Profile | None = None
    # The bytes of one row of the data.
    row_bytes: float = 0
    scores_by_row: bool = False
    jit_compile: bool = False
    # The dtype that most weights are computed in, and the one that they are kept in.
    compute_dtype: str = "float32"
    variable_dtype: str = "float32"
    # The analysis of the graph, on TensorFlow. With None, the whole step is assumed to split.
    split: SplitFacts | None = None
    # Whether micro-batches are ruled out, because they would change the result.
    whole_batches: bool = False


@dataclass
class _DeviceBytes:
    """One device's part of the state, and of the activations of the rows that it sees."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    # With micro-batches, the sum of the micro-batches' gradients.
    summed: int = 0
    fixed: float = 0
    per_row: float = 0
    # The bytes per row received from the previous stage of a pipeline.
    received: float = 0
    scores: bool = True


@dataclass
class MemoryModel:
    """A model laid out over a topology, which can quickly give its memory for any batch size."""

    footprint: Footprint
    topology: Topology
    _shares: list[_DeviceBytes] = field(init=False)

    def __post_init__(self) -> None:
        self._shares = _lay_out(self.footprint, self.topology)

    @property
    def handed_on(self) -> float:
        """The most bytes of a row that one stage of a pipeline gives to the next."""
        return max(share.received for share in self._shares)

    @property
    def split(self) -> SplitFacts | None:
        """The analysis that limits what this layout splits. A mesh needs none."""
        return None if self.topology.on_mesh else self.footprint.split

    def own_rows(self, batch_size: int) -> int:
        return self.topology.rows_a_device(batch_size)

    def rows_at_once(self, batch_size: int, micro_batch_size: int | None = None) -> int:
        size = None
        if not self.footprint.whole_batches:
            size = micro_batch_size or usual_micro_batch(self.topology, batch_size)
        return min(size or batch_size, self.own_rows(batch_size))

    def memory(self, batch_size: int, micro_batch_size: int | None = None) -> Memory:
        """Return the memory of the fullest device."""
        rows_at_once, own = (
            self.rows_at_once(batch_size, micro_batch_size),
            self.own_rows(batch_size),
        )
        in_micro_batches = rows_at_once < own
        scoring = self.footprint.row_bytes * own + self._scoring_bytes(batch_size, rows_at_once)
        # What is not proven to split runs on the whole batch, and its activations with it.
        proven = self.split.share if self.split else 1
        under_way = self.topology.replicas if self.topology.strategy == "pipeline" else 1
        rows = proven * min(under_way * rows_at_once, own) + (1 - proven) * batch_size

        def memory(share: _DeviceBytes) -> Memory:
            activations = share.fixed + (share.per_row + share.received) * rows
            return Memory(
                weights=share.weights,
                gradients=share.gradients + share.summed * in_micro_batches,
                optimizer=share.optimizer,
                activations=math.ceil(activations + scoring * share.scores),
            )

        return max(map(memory, self._shares), key=sum)

    def _scoring_bytes(self, batch_size: int, rows_at_once: int) -> float:
        """Return the bytes for scoring: values kept beyond one micro-batch, and pairs of rows."""
        footprint, profile = self.footprint, self.footprint.profile
        if profile is None:
            return 0
        copies = 1 + any(weight.trains for weight in footprint.weights)  # and their gradients
        if self.split:  # a micro-batch's rows are paired with all the gathered rows
            gathered = self.split.gathered_row_bytes * batch_size * (rows_at_once < batch_size)
            return copies * gathered + profile.activations.per_pair * rows_at_once * batch_size
        scored = self.own_rows(batch_size)
        if rows_at_once == scored:
            return profile.activations.per_pair * scored * batch_size
        gathered = 0 if footprint.scores_by_row else profile.output_bytes
        pairs = rows_at_once**2 if footprint.scores_by_row else scored * batch_size
        return copies * gathered * scored + profile.activations.per_pair * pairs


def usual_micro_batch(topology: Topology, rows: int) -> int | None:
    """Return the micro-batch size used even when memory is ample. Only a pipeline has one."""
    if topology.strategy != "pipeline":
        return None
    return -(-rows // (_MICRO_BATCHES_A_STAGE * topology.replicas))


def _lay_out(footprint: Footprint, topology: Topology) -> list[_DeviceBytes]:
    weights, count, profile = footprint.weights, topology.replicas, footprint.profile
    whole = _DeviceBytes(
        weights=sum(weight.bytes for weight in weights),
        gradients=sum(weight.bytes for weight in weights if weight.trains),
        optimizer=sum(variable.bytes for variable in footprint.optimizer),
    )
    whole.summed = whole.gradients
    if profile:
        whole.fixed, whole.per_row, _ = profile.activations
        if not (topology.on_mesh or topology.strategy == "tpu" or footprint.jit_compile):
            whole.per_row += profile.unfused_scratch
        elif is_cpu(topology.devices[0]):
            whole.per_row += profile.cpu_scratch
        elif kind_of(topology.devices[0]) == "GPU":  # the step copies its rows out of the block
            whole.per_row += profile.gpu_surplus + footprint.row_bytes
    if topology.strategy == "pipeline":
        return _stages(footprint, count, whole)
    if topology.strategy == "sharded":
        return _slices(footprint, count, whole)
    return [whole]


def _slices(footprint: Footprint, count: int, whole: _DeviceBytes) -> list[_DeviceBytes]:
    def part(array: Array) -> int:
        held, values = math.prod(shard_shape(array.shape, count)), math.prod(array.shape)
        return array.bytes * held // max(values, 1)

    weights = footprint.weights
    # A weight is whole while it is used, and so is its gradient until that is summed.
    gathered = max(((w.bytes - part(w)) * (1 + w.trains) for w in weights), default=0)
    share = _DeviceBytes(
        weights=sum(map(part, weights)),
        gradients=sum(part(weight) for weight in weights if weight.trains),
        optimizer=sum(map(part, footprint.optimizer)),
        fixed=whole.fixed / count + gathered,
        per_row=whole.per_row,
    )
    share.summed = share.gradients
    return [share]


def _stages(footprint: Footprint, count: int, whole: _DeviceBytes) -> list[_DeviceBytes]:
    weights, profile = footprint.weights, footprint.profile
    uses = profile.uses if profile else ()
    homes = _cut_into_stages(weights, uses, count)
    shares = _at_home(footprint, homes)
    for stage, share in shares.items():
        own = [use for use in uses if homes[use.weight] == stage]
        part = sum(use.kept for use in own) / (sum(use.kept for use in uses) or 1)
        share.per_row, share.received = whole.per_row * part, own[0].received if own else 0
        share.fixed = whole.fixed * share.weights / (whole.weights or 1)
        # A tied weight is copied to each stage that reads it, and gets a gradient there too.
        tied = [weights[i] for i in {i for use in own for i in use.tied if homes[i] != stage}]
        share.fixed += sum(weight.bytes * (1 + weight.trains) for weight in tied)
        share.summed = share.gradients + sum(weight.bytes for weight in tied if weight.trains)
        share.scores = stage == max(shares)
    return list(shares.values())


def _at_home(footprint: Footprint, devices: Sequence[int]) -> dict[int, _DeviceBytes]:
    """Return the variables' bytes on each device, given the device of each weight.

    An optimizer variable goes with its weight, or on the first device if it has none.
    """
    shares = {device: _DeviceBytes() for device in sorted({0, *devices})}
    for weight, device in zip(footprint.weights, devices, strict=True):
        shares[device].weights += weight.bytes
        shares[device].gradients += weight.bytes * weight.trains
    for variable in footprint.optimizer:
        device = 0 if variable.follows is None else devices[variable.follows]
        shares[device].optimizer += variable.bytes
    return shares
