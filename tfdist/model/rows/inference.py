"""What is known of an op's results, from what is known of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfdist.model.rows.graph import Op, Tensor
from tfdist.model.rows.layouts import (
    Lane,
    OpSplits,
    Shape,
    TensorInfo,
    size_array,
    with_size_symbols,
)
from tfdist.model.rows.lists import list_flow
from tfdist.model.rows.rules import RULES
from tfdist.model.rows.sizes import Size
from tfdist.model.rows.values import summed_axes, values_of

# These read a tensor's shape, which each replica can tell from its own part.
MEASURES = {"Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorListElementShape"}
MEASURES |= {"TrueAfter"}


def infer(op: Op, given: list[TensorInfo]) -> tuple[list[TensorInfo], Sequence[Lane]]:
    """Return a fact for each output, with no layout yet, and the lanes of the op."""
    flow = None
    if any(tensor.dtype == tf.variant for tensor in [*op.inputs[:1], *op.outputs[:1]]):
        flow = list_flow(op, given)
    elif op.type in RULES and _knows_ranks(op, given):
        flow = RULES[op.type](op, *given)
    flow = flow or OpSplits()
    varies = op.type not in MEASURES and ("Random" in op.type or any(f.varies for f in given))
    facts = []
    for index, tensor in enumerate(op.outputs):
        fact = flow.facts.get(index) or TensorInfo(
            flow.shapes[index] if index < len(flow.shapes) else None
        )
        facts.append(
            with_size_symbols(replace(fact, shape=merged(tensor, fact.shape), varies=varies))
        )
    if op.type == "BroadcastGradientArgs":
        return _broadcast_axes(given, facts), ()
    for index, value in enumerate(values_of(op, given, facts)):
        if value is not None and not _overflows(value, op.outputs[index].dtype):
            facts[index] = TensorInfo(tuple(map(Size, value.shape)), value)
    return facts, flow.lanes


def merged(tensor: Tensor, shape: Shape | None) -> Shape | None:
    """Combine a rule's shape with the one that TensorFlow knew while tracing."""
    if tensor.shape is None:
        return None if shape is None else tuple(shape)
    if shape is None or len(shape) != len(tensor.shape):
        shape = [None] * len(tensor.shape)
    return tuple(
        size if traced is None else Size(traced, (), bool(size and size.batched))
        for traced, size in zip(tensor.shape, shape, strict=True)
    )


def _knows_ranks(op: Op, given: list[TensorInfo]) -> bool:
    # The last two inputs of cuDNN's backward op are opaque, and have no rank.
    read = given[:-2] if op.type == "CudnnRNNBackpropV3" else given
    return all(fact.shape is not None for fact in read)


def _overflows(value: np.ndarray, dtype: tf.DType) -> bool:
    return dtype.is_integer and any(size and abs(size.factor) > dtype.max for size in value.flat)


def _broadcast_axes(given: list[TensorInfo], facts: list[TensorInfo]) -> list[TensorInfo]:
    """Return the facts of the outputs of BroadcastGradientArgs.

    An axis that is 1 in both shapes is left out, since the gradient is reshaped after its sum.
    """
    first, second = (fact.sizes() for fact in given)
    if first is None or second is None:
        return facts
    found = summed_axes(first, second), summed_axes(second, first)
    return [
        replace(fact, axes=(sure, maybe))
        if maybe
        else TensorInfo((Size(len(sure)),), size_array([Size(axis) for axis in sorted(sure)]))
        for fact, (sure, maybe) in zip(facts, found, strict=True)
    ]
