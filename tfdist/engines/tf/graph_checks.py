"""The checks that TensorFlow's CPU kernels make and XLA drops, read from a traced step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import tensorflow as tf

from tfdist.data.limits import Limit

# Ops that hand the values of their first input on unchanged.
_CARRIERS = {"Cast", "Reshape", "Squeeze", "ExpandDims", "Identity"}
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}


@dataclass
class Checks:
    # Those that can be made on the data itself.
    limits: list[Limit] = field(default_factory=list)
    # Whether there are others, which only a run without XLA would make.
    others: bool = False


def find_checks(ops: Iterable[tf.Operation], arrays: Mapping[str, Any]) -> Checks:
    """Return the checks that a graph makes on its data, such as the ranges of ids and labels.

    `ops` are in the order they were made, and `arrays` are the batch's placeholders by name.
    """
    names = {tensor.name: name for name, tensor in arrays.items() if isinstance(tensor, tf.Tensor)}
    checks, from_data = Checks(), set(names)
    for op in ops:
        if op.type not in _SHAPE_OPS and any(tensor.name in from_data for tensor in op.inputs):
            from_data.update(tensor.name for tensor in op.outputs)
        if lookup := _lookup(op):
            kind, indices, count = lookup
            name = names.get(_origin(indices).name)
            if name and count:
                checks.limits.append(Limit(name, kind, count))
            else:
                checks.others |= indices.name in from_data
        elif op.type == "Assert" or op.name.endswith("/AssertGuard"):
            checks.others |= op.inputs[0].name in from_data
    return checks


def _lookup(op: tf.Operation) -> tuple[Literal["ids", "labels"], tf.Tensor, int | None] | None:
    if op.type == "SparseSoftmaxCrossEntropyWithLogits":
        return "labels", op.inputs[1], op.inputs[0].shape[-1]
    if op.type == "GatherV2" and _origin(op.inputs[0]).op.type == "ReadVariableOp":
        axis = tf.get_static_value(op.inputs[2])
        return "ids", op.inputs[1], None if axis is None else op.inputs[0].shape[int(axis)]
    if op.type == "ResourceGather":
        return (
            "ids",
            op.inputs[1],
            tf.raw_ops.ReadVariableOp(resource=op.inputs[0], dtype=op.outputs[0].dtype).shape[0],
        )
    return None


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while True:
        op = tensor.op
        if op.type in _CARRIERS:
            tensor = op.inputs[0]
        elif op.type == "SelectV2" and _wraps_negatives(*op.inputs):
            tensor = op.inputs[2]
        else:
            return tensor


def _wraps_negatives(condition: tf.Tensor, wrapped: tf.Tensor, plain: tf.Tensor) -> bool:
    """Return whether a select is `where(ids < 0, ids + size, ids)`, as in Keras's `take`."""
    ops = condition.op, wrapped.op
    return [op.type for op in ops] == ["Less", "AddV2"] and all(op.inputs[0] is plain for op in ops)
