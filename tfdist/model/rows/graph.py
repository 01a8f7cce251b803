"""A traced function as a plain list of ops, with calls inlined and every side effect explicit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf

# These return their inputs. The gradients that some of them affect are in the graph already.
_IDENTITIES = {"Identity", "IdentityN", "PlaceholderWithDefault", "Snapshot", "StopGradient"}
_READS = {"ReadVariableOp", "ResourceGatherNd", "DisableCopyOnRead"}
_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
_BODIES = {"While": ("cond", "body"), "If": ("then_branch", "else_branch")}
# The message of a PreventGradient that must run, on a whole tensor, though nothing reads it.
NEEDED_WHOLE = "tfdist: needed whole"
# Attributes that describe the graph which the op came from.
_STALE = ("_class", "_output_shapes")


@dataclass(eq=False, slots=True)
class Tensor:
    dtype: tf.DType
    # As TensorFlow knew it while tracing. None is an unknown rank.
    shape: tuple[int | None, ...] | None
    # Printing these would follow every path through the graph.
    op: Op | None = field(default=None, repr=False)
    readers: list[Op] = field(default_factory=list, repr=False)
    # For a variable's handle, the tensor that the variable holds.
    held: Tensor | None = None


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The name of the op in the outermost graph that this one is part of.
    name: str
    source: tf.Operation
    # Builds the op, where it is not a copy of `source`.
    function: Callable[..., Sequence[tf.Tensor]] | None = None
    bodies: list[Graph] = field(default_factory=list)
    # Whether it came from a function with `jit_compile=True`.
    needs_xla: bool = False
    reads: list[Tensor] = field(default_factory=list)
    writes: list[Tensor] = field(default_factory=list)
    # Whether it must run though nothing reads it, as an assertion must.
    kept: bool = False
    # Whether it has state outside the variables, as tf.random and Python code have.
    unrepeatable: bool = False

    def __post_init__(self) -> None:
        for tensor in self.outputs:
            tensor.op = self

    @property
    def has_effect(self) -> bool:
        return self.kept or self.unrepeatable or bool(self.writes)

    @property
    def is_pure(self) -> bool:
        return not (self.has_effect or self.reads)

    def attr(self, name: str, default: Any = None) -> Any:
        return self.source.get_attr(name) if name in self.attributes else default

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {name: v for name, v in self.source.node_def.attr.items() if name not in _STALE}


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor]
    ops: list[Op]
    outputs: list[Tensor]

    def prune(self) -> None:
        """Drop the ops that nothing needs, and note who reads each tensor."""
        needed, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if op.has_effect or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        self.ops = ops[::-1]
        for tensor in needed.union(self.inputs):
            tensor.readers = []
        for op in self.ops:
            for tensor in op.inputs:
                tensor.readers.append(op)

    def all_ops(self) -> Iterable[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()


def read_graph(traced: Any) -> Graph:
    """Convert a `FuncGraph`. The inputs are its arguments and then its captures."""
    handles = {id(variable.handle): _like(variable) for variable in traced.variables}
    held = {id(inner): handles.get(id(outer)) for outer, inner in traced.captures}
    inputs = [_like(tensor, held.get(id(tensor))) for tensor in traced.inputs]
    return _read_body(traced, inputs, None, needs_xla=False)


def called_function(op: tf.Operation, name: str) -> Any:
    # TensorFlow has no public way from an op to a function that it calls.
    graph = op.graph
    while not graph._is_function(name):
        graph = graph.outer_graph
    return graph._get_function(name)


def called_graph(op: tf.Operation, attribute: str) -> Any:
    """Return the graph of the function that one of the op's attributes names."""
    return called_function(op, op.get_attr(attribute).name).graph


def _read_body(traced: Any, inputs: list[Tensor], name: str | None, needs_xla: bool) -> Graph:
    ops: list[Op] = []
    graph = Graph(inputs, ops, _inline(traced, inputs, ops, name, needs_xla))
    graph.prune()
    return graph


def _inline(
    traced: Any, inputs: list[Tensor], ops: list[Op], name: str | None, needs_xla: bool
) -> list[Tensor]:
    """Append a function's ops to `ops`, and return its results."""
    known = {tensor.name: given for tensor, given in zip(traced.inputs, inputs, strict=True)}
    for source in _in_order(traced.get_operations()):
        kind = source.type
        if kind in ("Placeholder", "NoOp"):
            continue
        given = [known[tensor.name] for tensor in source.inputs]
        if kind in _IDENTITIES:
            results = given
        elif kind.endswith("PartitionedCall"):
            compiled = needs_xla or source.node_def.attr["_XlaMustCompile"].b
            results = _inline(called_graph(source, "f"), given, ops, name or source.name, compiled)
        else:
            op = Op(kind, given, list(map(_like, source.outputs)), name or source.name, source)
            op.needs_xla = needs_xla
            results = _append(op, ops)
        for tensor, result in zip(source.outputs, results, strict=False):
            known[tensor.name] = result
            if result.op is None or result.op.source is not source:
                result.shape = _static(tensor.shape.merge_with(result.shape))
    return [known[tensor.name] for tensor in traced.outputs]


def _in_order(sources: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Sort ops topologically. A loop's gradient gives the loop inputs that are made after it."""
    ordered: dict[tf.Operation, None] = {}

    def add(source: tf.Operation) -> None:
        for tensor in source.inputs:
            if tensor.op not in ordered:
                add(tensor.op)
        ordered[source] = None

    for source in sources:
        add(source)
    return list(ordered)


def _append(op: Op, ops: list[Op]) -> list[Tensor]:
    """Append an op with its effects filled in, and return the tensors that stand for its own."""
    if op.type.removeprefix("Stateless") in _BODIES:
        return _append_control_flow(op, ops)
    if op.type == "ResourceGather" and op.inputs[0].held:  # only the read must be ordered
        axis = op.attr("batch_dims")
        op.inputs[0] = _read(op.inputs[0], op, ops)
        op.function = lambda table, ids: [tf.gather(table, ids, axis=axis, batch_dims=axis)]
    elif op.type == "PreventGradient" and op.attr("message").decode() == NEEDED_WHOLE:
        op.type, op.kept, op.function = "NeededWhole", True, lambda x: [x]
    elif op.source.op_def.is_stateful and not op.type.startswith("CudnnRNN"):
        resources = [tensor for tensor in op.inputs if tensor.dtype == tf.resource]
        variables = [tensor for tensor in resources if tensor.held]
        (op.reads if op.type in (*_READS, "VariableShape") else op.writes).extend(variables)
        op.kept = op.type in _CHECKS
        # Nothing is known of what the functions of an op such as Case do.
        calls = any(value.HasField("func") or value.list.func for value in op.attributes.values())
        op.unrepeatable = not op.kept and (calls or not variables or variables != resources)
    else:
        op.unrepeatable = op.type == "PyFuncStateless" or bool(op.attr("dropout"))
    ops.append(op)
    return op.outputs


def _append_control_flow(op: Op, ops: list[Op]) -> list[Tensor]:
    op.type = op.type.removeprefix("Stateless")
    first = int(op.type == "If")  # a branch does not take the condition
    for attribute in _BODIES[op.type]:
        traced = called_graph(op.source, attribute)
        pairs = zip(traced.inputs, op.inputs[first:], strict=True)
        inputs = [_like(inner, outer.held) for inner, outer in pairs]
        op.bodies.append(_read_body(traced, inputs, op.name, needs_xla=False))
    results = list(op.outputs)
    if op.type == "While":
        body = op.bodies[1]
        for index, tensor in enumerate(op.inputs):
            if body.outputs[index] is body.inputs[index]:
                results[index] = tensor
    inner = [each for body in op.bodies for each in body.ops]
    op.kept = any(each.kept for each in inner)
    op.unrepeatable = any(each.unrepeatable for each in inner)
    readers = {
        index: [reader for body in op.bodies for reader in body.inputs[index - first].readers]
        for index, tensor in enumerate(op.inputs)
        if tensor.held
    }
    op.writes = [op.inputs[index] for index in readers if any(r.writes for r in readers[index])]
    for index, found in readers.items():
        if found and op.inputs[index] not in op.writes:
            if all(reader.type == "ReadVariableOp" for reader in found):
                _read_beforehand(op, index, index - first, ops)
            else:
                op.reads.append(op.inputs[index])
    ops.append(op)
    return results


def _read_beforehand(op: Op, index: int, inner: int, ops: list[Op]) -> None:
    """Pass a variable's value into a loop or branch that only reads it, to make that pure."""
    like = op.inputs[index] = _read(op.inputs[index], op, ops)
    for body in op.bodies:
        handle = body.inputs[inner]
        handle.dtype, handle.shape, handle.held = like.dtype, like.shape, None
        values = {reader.outputs[0] for reader in handle.readers}
        for each in body.ops:
            each.inputs = [handle if tensor in values else tensor for tensor in each.inputs]
        body.outputs = [handle if tensor in values else tensor for tensor in body.outputs]
        body.prune()


def _read(variable: Tensor, near: Op, ops: list[Op]) -> Tensor:
    assert variable.held is not None
    dtype, shape = variable.held.dtype, variable.held.shape

    def read(handle: tf.Tensor) -> list[tf.Tensor]:
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)]

    op = Op("ReadVariableOp", [variable], [Tensor(dtype, shape)], near.name, near.source, read)
    op.reads = [variable]
    ops.append(op)
    return op.outputs[0]


def _like(tensor: tf.Tensor, held: Tensor | None = None) -> Tensor:
    return Tensor(tensor.dtype, _static(tensor.shape), held=held)


def _static(shape: tf.TensorShape) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape.as_list())
