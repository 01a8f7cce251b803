"""Ordering a replica's nodes into rounds, each of which ends with its exchanges, fused."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import tensorflow as tf

from tfdist.engines.tf.replicas.nodes import Node, NodeOutput, ancestors
from tfdist.engines.tf.replicas.windows import ReplicaPosition, length

Item = TypeVar("Item")

_BUCKET_VALUES = 1 << 23


@dataclass
class Round:
    nodes: list[Node] = field(default_factory=list)
    exchanges: list[Node] = field(default_factory=list)


def rounds_of(
    nodes: Sequence[Node], results: Sequence[NodeOutput], recomputes: bool
) -> list[Round]:
    """Schedule nodes into rounds as late as possible, so that exchanges meet and little is held.

    What an exchange sends is computed early, which frees the rows that it comes from. That does
    not hold where each round `recomputes` them anyway.
    """
    roots = [*(node for node in nodes if node.has_effect), *(value.node for value in results)]
    needed = ancestors(roots)
    nodes = [node for node in nodes if node in needed]
    earliest: dict[Node, int] = {}
    for node in nodes:
        starts = (earliest[each] + bool(each.exchange) for each in node.before())
        earliest[node] = max(starts, default=0)
    last = max((start + bool(node.exchange) for node, start in earliest.items()), default=0)
    latest = {node: last - bool(node.exchange) for node in nodes}
    for node in reversed(nodes):
        for each in node.before():
            is_early = node.exchange and not recomputes
            limit = earliest[each] if is_early else latest[node] - bool(each.exchange)
            latest[each] = min(latest[each], limit)
    rounds = [Round() for _ in range(last + 1)]
    for node in nodes:
        (rounds[latest[node]].exchanges if node.exchange else rounds[latest[node]].nodes).append(
            node
        )
    position = {node: index for index, node in enumerate(nodes)}
    for this in rounds:  # what is ready first travels while the rest is computed
        this.exchanges.sort(
            key=lambda node: max(map(position.__getitem__, node.before()), default=0)
        )
    return rounds


def fuse_exchanges(
    rounds: Sequence[Round], alone: int | None, halved: Collection[Node], xla: bool
) -> None:
    """Send each round's tensors in a few flat buffers.

    A tensor with `alone` values or more gets a buffer of its own. `halved` ones travel as float16.
    """
    for this, following in pairwise(rounds):
        kinds: dict[tuple[Any, ...], list[Node]] = {}
        for node in this.exchanges:
            wire = tf.float16 if node in halved else _wire_dtype(node.inputs[0].dtype)
            kinds.setdefault((node.exchange, wire, node.device), []).append(node)
        fused = [
            _fused(bucket, wire, xla)
            for (_, wire, _), nodes in kinds.items()
            for bucket in buckets(nodes, lambda node: node.inputs[0].elements, alone)
        ]
        this.nodes += [pack for pack, _, _ in fused]
        this.exchanges = [exchange for _, exchange, _ in fused]
        following.nodes[:0] = [unpack for _, _, unpack in fused]


def sent_bytes(rounds: Sequence[Round]) -> int:
    """Return the bytes that each replica sends in a step's exchanges."""
    sent = [node.inputs[0] for each in rounds for node in each.exchanges]
    return sum(value.elements * _wire_dtype(value.dtype).size for value in sent)


def _wire_dtype(dtype: tf.DType) -> tf.DType:
    """Return a dtype that holds this one's values exactly, and that every collective takes."""
    if dtype in (tf.float16, tf.float64):
        return dtype
    return tf.int64 if dtype.is_integer and dtype.size > 2 else tf.float32


def buckets(
    items: Sequence[Item], size_of: Callable[[Item], int], alone: int | None = None
) -> Iterator[list[Item]]:
    """Group arrays into buffers of 32 MiB or so."""
    bucket, size = [], 0
    for item in items:
        if alone and size_of(item) >= alone:
            yield [item]
            continue
        bucket.append(item)
        size += size_of(item)
        if size >= _BUCKET_VALUES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def _fused(bucket: Sequence[Node], wire: tf.DType, xla: bool) -> tuple[Node, Node, Node]:
    """Return nodes that pack the bucket's tensors, exchange the buffer, and unpack it."""
    parts, first = [node.inputs[0] for node in bucket], bucket[0]
    buffer, joined = (NodeOutput(wire, sum(part.elements for part in parts)) for _ in range(2))
    # A part's shape is the same on every replica. What the trace does not know of it is measured.
    traced: dict[NodeOutput, tf.TensorShape] = {}
    measured = {part: NodeOutput(tf.int32) for part in parts if part.shape is None}

    def pack(at: ReplicaPosition, *tensors: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip(parts, tensors, strict=True))
        traced.update(
            {part: tf.TensorShape(part.shape).merge_with(given[part].shape) for part in parts}
        )
        flat = [tf.cast(tf.reshape(tensor, [-1]), wire) for tensor in tensors]
        return [tf.concat(flat, axis=0), *(tf.shape(given[part]) for part in measured)]

    def unpack(at: ReplicaPosition, flat: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip(measured, tensors, strict=True))
        shapes = [_sizes(traced[part], given.get(part)) for part in parts]
        counts = [math.prod(s) if isinstance(s, list) else tf.reduce_prod(s) for s in shapes]
        if first.exchange == "concat":
            flat = tf.reshape(flat, [at.replicas, length(flat, 0) // at.replicas])
            shapes = [_times_first(shape, at.replicas) for shape in shapes]
        chunks = tf.split(flat, counts, axis=-1) if len(parts) > 1 else [flat]
        triples = zip(chunks, shapes, parts, strict=True)
        return [tf.cast(tf.reshape(chunk, shape), part.dtype) for chunk, shape, part in triples]

    wholes = [node.outputs[0] for node in bucket]
    return (
        Node(pack, parts, [buffer, *measured.values()], xla=xla),
        Node(None, [buffer], [joined], exchange=first.exchange, device=first.device),
        Node(unpack, [joined, *measured.values()], wholes, xla=xla, device=first.device),
    )


def _sizes(traced: tf.TensorShape, measured: Any) -> Any:
    """Return a shape as a list of sizes, or as a tensor if not even its rank is known."""
    if traced.rank is None:
        return measured
    return [measured[axis] if size is None else size for axis, size in enumerate(traced)]


def _times_first(shape: Any, factor: int) -> Any:
    if isinstance(shape, list):
        return [factor * shape[0], *shape[1:]]
    return tf.concat([factor * shape[:1], shape[1:]], axis=0)
