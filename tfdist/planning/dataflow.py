"""What a traced step needs in memory and arithmetic, worked out as a compiler would.

Both backends translate their graphs into `Operation`s. Dead ones are dropped, element-wise ones
are fused into their readers, and a tensor lives from the kernel that writes it to its last reader.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal, NamedTuple

# How an operation fuses. A view shares its input's memory. Cheap element-wise work may be repeated
# in each reader. Costly work fuses only into a sole reader, as does lengthy work, such as the
# polynomial for an error function. A reduction can absorb such work; a kernel cannot.
Kind = Literal["view", "cheap", "costly", "lengthy", "reduction", "kernel"]
_ELEMENT_WISE = ("cheap", "costly", "lengthy")
_FUSING = (*_ELEMENT_WISE, "reduction")
# On a CPU, XLA fuses only cheap work, and hands reductions to a library.
_ON_A_CPU: dict[Kind, Kind] = {"costly": "reduction", "lengthy": "reduction", "reduction": "kernel"}
# On a GPU, it repeats even costly work to save a trip to memory.
_ON_A_GPU: dict[Kind, Kind] = {"costly": "cheap"}


class QuadraticInRows(NamedTuple):
    """An amount as a quadratic in the number of rows. `per_pair` comes from pairwise losses."""

    fixed: float = 0
    per_row: float = 0
    per_pair: float = 0


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    itemsize: int


@dataclass(eq=False)
class Operation:
    kind: Kind
    inputs: list[Value]
    outputs: list[Value]
    # Only matrix products and convolutions count; other arithmetic is bound by memory traffic.
    flops: float = 0
    # How many kernels it stands for: a loop is many.
    launches: int = 1
    # Extra bytes that XLA needs on a CPU, where it has no dedicated kernel for this operation.
    cpu_scratch: int = 0
    # Extra bytes on a GPU, where the gradient of a max pooling reads a copy of the input.
    gpu_scratch: int = 0


@dataclass
class Dataflow:
    """A step's graph, traced with a number of rows that divides none of the model's own sizes."""

    rows: int
    weights: list[Value]
    operations: list[Operation] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    loss: list[Value] = field(default_factory=list)
    gradients: list[Value] = field(default_factory=list)


class WeightSegment(NamedTuple):
    """The part of the forward pass from one weight's first use to the next's.

    Amounts are per row.
    """

    weight: int
    flops: float
    # Bytes kept for the backward pass, and bytes received from the part before this one.
    kept: float
    received: float
    # Weights that it reads and that were first used earlier.
    tied: tuple[int, ...] = ()


@dataclass(frozen=True)
class Profile:
    # Bytes at the peak, apart from the weights and their gradients.
    activations: QuadraticInRows
    # Bytes per row: XLA's extra on a CPU, the extra without XLA, and the model's outputs.
    cpu_scratch: float
    unfused_scratch: float
    output_bytes: float
    flops: QuadraticInRows
    # Bytes read and written.
    traffic: QuadraticInRows
    # Kernels launched, and kernels compiled. A loop counts many times in the first, once in the
    # second.
    kernels: int
    written_kernels: int
    uses: tuple[WeightSegment, ...]
    # Bytes per row that XLA takes on a GPU beyond `activations`. It may be negative.
    gpu_surplus: float = 0


def unpooling_scratch(pooled_from: Value) -> tuple[int, int]:
    """Return the scratch bytes of a max pooling's gradient, on a CPU and on a GPU.

    On a CPU, XLA finds each maximum with a grid of int32 for every axis.
    """
    values = _values(pooled_from)
    return values * len(pooled_from.shape) * 4, values * pooled_from.itemsize


def profile(flow: Dataflow) -> Profile:
    results = [*flow.outputs, *flow.loss, *flow.gradients]
    operations, same = _without_views(_needed(flow.operations, results))
    outputs, loss, gradients = (
        {same.get(value, value) for value in values}
        for values in (flow.outputs, flow.loss, flow.gradients)
    )
    # Where there is a loss, nobody keeps the outputs.
    kept = (loss | gradients) or outputs
    operations = _needed(operations, kept)
    kernels = _fused(operations, kept)
    live = _live_bytes(kernels, gradients, flow.rows)
    moved = [_bytes(value, flow.rows) for k in kernels for value in (*k.inputs, *k.outputs)]
    peak = max(live, key=lambda growth: growth.per_row, default=QuadraticInRows())
    forward = _needed(kernels, loss or outputs)
    received = _received(flow, _needed(operations, loss or outputs))

    def beyond_peak(others: list[Operation]) -> float:
        rows = (each.per_row for each in _live_bytes(others, gradients, flow.rows))
        return max(0, max(rows, default=0) - peak.per_row)

    scratch = sum(_growth(kernel.cpu_scratch, flow.rows).per_row for kernel in kernels)
    return Profile(
        activations=peak._replace(per_pair=max((each.per_pair for each in live), default=0)),
        cpu_scratch=scratch + beyond_peak(_cpu_kernels(operations, kept, flow.weights)),
        unfused_scratch=beyond_peak(operations),
        output_bytes=sum(_bytes(value, flow.rows).per_row for value in flow.outputs),
        flops=_total(_growth(kernel.flops, flow.rows) for kernel in kernels),
        traffic=_total(moved),
        kernels=sum(kernel.launches for kernel in kernels),
        written_kernels=len(kernels),
        uses=_uses(flow, forward, dict(zip(kernels, live, strict=True)), peak.per_row, received),
        gpu_surplus=_gpu_row_bytes(operations, kept, gradients, flow.rows) - peak.per_row,
    )


def _needed(operations: Sequence[Operation], results: Iterable[Value]) -> list[Operation]:
    wanted, needed = set(results), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            needed.append(operation)
    return needed[::-1]


def _without_views(operations: list[Operation]) -> tuple[list[Operation], dict[Value, Value]]:
    same: dict[Value, Value] = {}
    others = []
    for operation in operations:
        inputs = [same.get(value, value) for value in operation.inputs]
        if operation.kind == "view":
            same.update(zip(operation.outputs, inputs, strict=False))
        else:
            others.append(replace(operation, inputs=inputs))
    return others, same


def _fused(
    operations: list[Operation], results: set[Value], repeats: bool = False
) -> list[Operation]:
    """Fuse element-wise operations into their readers, and return the kernels that remain.

    Each kernel's inputs include those of the work fused into it. A value that is in memory anyway
    is read from there, unless `repeats` has each reader recompute all cheap work.
    """
    readers: dict[Value, set[Operation]] = defaultdict(set)
    reads: dict[Operation, dict[Value, None]] = {}
    for operation in reversed(operations):
        hosts = {reader for value in operation.outputs for reader in readers[value]}
        repeatable = operation.kind == "cheap" and (repeats or not _merges(operation))
        fuses = repeatable or (operation.kind in _ELEMENT_WISE and len(hosts) == 1)
        fuses = fuses and all(host.kind in _FUSING for host in hosts)
        if not fuses or not results.isdisjoint(operation.outputs):
            again = repeats and operation.kind == "cheap"
            hosts = {operation, *(host for host in hosts if again and host.kind in _FUSING)}
            reads[operation] = {}
        for host in hosts:
            for value in operation.outputs:
                reads[host].pop(value, None)
            reads[host].update(dict.fromkeys(operation.inputs))
        for value in operation.inputs:
            readers[value] |= hosts
    return [replace(op, inputs=list(reads[op])) for op in reversed(reads)]


def _merges(operation: Operation) -> bool:
    """Return whether an operation joins several full-size inputs, as a skip connection does.

    If such a sum were repeated in its readers, each layer would read all the layers before it.
    """
    size = _values(operation.outputs[0]) * operation.outputs[0].itemsize
    return sum(_values(value) * value.itemsize >= size for value in set(operation.inputs)) > 1


def _gpu_row_bytes(
    operations: list[Operation], results: set[Value], apart: set[Value], rows: int
) -> float:
    bolder = [replace(each, kind=_ON_A_GPU.get(each.kind, each.kind)) for each in operations]
    live = _live_bytes(_fused(bolder, results, repeats=True), apart, rows)
    scratch = sum(_growth(each.gpu_scratch, rows).per_row for each in operations)
    return max((each.per_row for each in live), default=0) + scratch


def _cpu_kernels(
    operations: list[Operation], results: set[Value], weights: list[Value]
) -> list[Operation]:
    """Return the kernels that XLA makes for a CPU, where none writes over its input."""
    spread = _with_statistics_spread(operations, weights)
    lesser = [replace(each, kind=_ON_A_CPU.get(each.kind, each.kind)) for each in spread]
    return [replace(kernel, kind="kernel") for kernel in _fused(lesser, results, True)]


def _with_statistics_spread(
    operations: list[Operation], weights: list[Value]
) -> Iterator[Operation]:
    """Yield the operations, adding a full-size copy of each statistic that is broadcast twice.

    On a CPU, XLA keeps such a value, like a softmax's sum or a normalization's scale, at full size.
    """
    statistics = {weight for weight in weights if len(weight.shape) == 1}
    spreads: dict[Operation, list[Value]] = {}
    for operation in operations:
        if operation.kind == "reduction":
            statistics.update(value for value in operation.outputs if _values(value) > 1)
        elif operation.kind in _ELEMENT_WISE:
            read = [value for value in dict.fromkeys(operation.inputs) if value in statistics]
            if any(_values(value) >= _values(operation.outputs[0]) for value in read):
                statistics.update(operation.outputs)
            else:
                spreads[operation] = read
    readers = Counter(value for read in spreads.values() for value in read)
    copies: dict[Value, Value] = {}
    for operation in operations:
        twice = [value for value in spreads.get(operation, ()) if readers[value] > 1]
        for value in (value for value in twice if value not in copies):
            copies[value] = Value(operation.outputs[0].shape, value.itemsize)
            yield Operation("kernel", [value], [copies[value]])
        yield replace(operation, inputs=[copies[v] if v in twice else v for v in operation.inputs])


def _live_bytes(
    kernels: Sequence[Operation], apart: set[Value], rows: int
) -> list[QuadraticInRows]:
    """Return the bytes that are live while each kernel runs, leaving out the values in `apart`."""
    last = {value: index for index, kernel in enumerate(kernels) for value in kernel.inputs}
    changes: list[list[QuadraticInRows]] = [[] for _ in range(len(kernels) + 1)]
    sizes: dict[Value, QuadraticInRows] = {}
    for index, kernel in enumerate(kernels):
        for value in (value for value in kernel.outputs if value not in apart):
            size = sizes[value] = _bytes(value, rows)
            # Element-wise work writes over an input of its own size that nobody else needs.
            in_place = kernel.kind in _ELEMENT_WISE and any(
                last[source] == index and sizes.get(source) == size for source in kernel.inputs
            )
            changes[index + in_place].append(size)
            changes[last.get(value, index) + 1].append(QuadraticInRows(*(-part for part in size)))
    return list(accumulate(map(_total, changes[:-1]), lambda *pair: _total(pair)))


def _first_uses(flow: Dataflow, forward: list[Operation]) -> tuple[dict[int, int], list[list[int]]]:
    """Return each weight's first use, in order of use, and the weights each operation reads."""
    origins = {weight: [index] for index, weight in enumerate(flow.weights)}
    starts: dict[int, int] = {}
    read: list[list[int]] = [[] for _ in forward]
    for position, kernel in enumerate(forward):
        weights = [index for value in kernel.inputs for index in origins.get(value, ())]
        if any(_bytes(value, flow.rows).per_row for value in kernel.outputs):
            read[position] = weights
            for index in weights:
                starts.setdefault(index, position)
        else:  # it only prepares the weights, as a cast does
            origins |= dict.fromkeys(kernel.outputs, weights)
    starts |= {index: len(forward) for index in range(len(flow.weights)) if index not in starts}
    return starts, read


def _received(flow: Dataflow, unfused: list[Operation]) -> dict[int, float]:
    """Return the bytes per row that would cross a pipeline's cut before each weight.

    The operations are unfused, because a pipeline is cut before XLA fuses it.
    """
    last = {value: index for index, operation in enumerate(unfused) for value in operation.inputs}
    changes = [0.0] * (len(unfused) + 1)
    for index, operation in enumerate(unfused):
        for value in operation.outputs:
            size = _bytes(value, flow.rows).per_row
            changes[index + 1] += size
            changes[last.get(value, index) + 1] -= size
    crossing = list(accumulate(changes))
    return {weight: crossing[start] for weight, start in _first_uses(flow, unfused)[0].items()}


def _uses(
    flow: Dataflow,
    forward: list[Operation],
    live: dict[Operation, QuadraticInRows],
    peak: float,
    received: dict[int, float],
) -> tuple[WeightSegment, ...]:
    starts, read = _first_uses(flow, forward)
    edges = [0, *list(starts.values())[1:], len(forward)]
    held = [0, *accumulate((live[kernel].per_row for kernel in forward[:-1]), max), peak]
    return tuple(
        WeightSegment(
            weight=index,
            flops=sum(_growth(kernel.flops, flow.rows).per_row for kernel in forward[start:stop]),
            kept=held[stop] - held[start],
            received=received[index],
            tied=tuple(
                {each for some in read[start:stop] for each in some if starts[each] < start}
            ),
        )
        for index, start, stop in zip(starts, edges, edges[1:], strict=False)
    )


def _values(value: Value) -> int:
    return math.prod(value.shape)


def _bytes(value: Value, rows: int) -> QuadraticInRows:
    return _growth(_values(value) * value.itemsize, rows)


def _growth(amount: float, rows: int) -> QuadraticInRows:
    if amount % rows:
        return QuadraticInRows(fixed=amount)
    if amount % rows**2:
        return QuadraticInRows(per_row=amount // rows)
    return QuadraticInRows(per_pair=amount // rows**2)


def _total(growths: Iterable[QuadraticInRows]) -> QuadraticInRows:
    return QuadraticInRows(*map(sum, zip(*growths, strict=True)))
