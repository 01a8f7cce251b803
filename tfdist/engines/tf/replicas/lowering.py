"""From the proof of a split to the nodes that each replica runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from tfdist.engines.tf.replicas import kernels
from tfdist.engines.tf.replicas.control_flow import Branches, Loop
from tfdist.engines.tf.replicas.nodes import Node, NodeOutput, ancestors, part_shape
from tfdist.engines.tf.replicas.stages import run_alone, stages_of
from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.choices import Choice, Need
from tfdist.model.rows.graph import Op, Tensor
from tfdist.model.rows.layouts import SUM, Layout, Partial, Rows, TensorInfo
from tfdist.model.rows.proof import Proof, can_exchange


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the program depends on, beside the step."""

    replicas: int = 1
    # Whether the replicas share no process, so that none can run an op for the others.
    apart: bool = False
    xla: bool = False
    # The same seed gives other values under XLA, so draws stay outside it if Keras's would.
    draws_in_xla: bool = False
    # The half-precision dtypes whose sums over rows are taken in float32.
    widened: Collection[tf.DType] = ()
    # On a mesh, marks the axis of a micro-batch's rows, for XLA to split.
    spread: Callable[[tf.Tensor, int], tf.Tensor] = lambda part, axis: part


class Lowering:
    """The conversion of a proof into a replica's nodes.

    `whole_inputs` are the step's inputs that are available whole as well as in rows.

    It is None for the body of a loop or branch.
    """

    def __init__(
        self, proof: Proof, target: Target, whole_inputs: Collection[Tensor] | None
    ) -> None:
        self._proof, self._target, self._whole_inputs = proof, target, whole_inputs
        self._values: dict[tuple[Tensor, Layout], NodeOutput] = {}
        self.nodes: list[Node] = []
        # What the program takes: an input, and whether whole or as a replica's rows.
        self.sources: dict[NodeOutput, tuple[Tensor, Layout]] = {}
        for op, choice in proof.choices.items():
            self._add_op(op, choice)
        pairs = zip(proof.graph.outputs, proof.results, strict=True)
        self.results = [self._get(tensor, to) for tensor, to in pairs if to is not Need.NOTHING]
        self._order_effects()
        self._keep_draws_from_xla()

    def _get(self, tensor: Tensor, layout: Layout | Need) -> NodeOutput:
        made = self._proof.made(tensor)
        layout = made if isinstance(layout, Need) else layout
        if (tensor, layout) not in self._values:
            is_given = not layout and tensor in (self._whole_inputs or ())
            if tensor.op is None and (layout == made or is_given):
                value = self._source(tensor, layout)
            elif layout is None:
                value = self._joined(tensor, self._get(tensor, made), made)
            elif isinstance(layout, Rows):
                take = partial(_take, layout, self._target)
                value = self._local(take, self._get(tensor, None), tensor, layout)
            else:
                value = self._local(kernels.first_term, self._get(tensor, None), tensor, layout)
            self._values[tensor, layout] = value
        return self._values[tensor, layout]

    def _source(self, tensor: Tensor, layout: Layout) -> NodeOutput:
        value = self._value(tensor, layout)
        self.sources[value] = tensor, layout
        if isinstance(layout, Rows) and self._whole_inputs is not None:
            return self._local(
                partial(_take_micro_batch, layout, self._target), value, tensor, layout
            )
        return value

    def _local(
        self, build: Callable[..., Any], value: NodeOutput, tensor: Tensor, to: Layout
    ) -> NodeOutput:
        return self._add(build, [value], [tensor], [to], is_local=True).outputs[0]

    def _joined(self, tensor: Tensor, value: NodeOutput, layout: Layout) -> NodeOutput:
        """Exchange the replicas' rows or terms, and return the whole tensor."""

        def finish(at: ReplicaPosition, joined: tf.Tensor) -> list[tf.Tensor]:
            if isinstance(layout, Rows):
                joined = at.window(layout.count).assemble(joined, layout)
            elif not adds:
                joined = kernels.joined_terms(joined, layout) if layout else joined[0]
            return [tf.cast(joined, tensor.dtype)]

        adds = layout == SUM and value.dtype.is_floating
        if not adds:
            stacked = NodeOutput(value.dtype, value.elements, is_rows=value.is_rows)
            node = Node(lambda _, x: [x[None]], [value], [stacked], is_local=layout is not None)
            node.xla = self._target.xla
            self.nodes.append(node)
            value = stacked
        total = NodeOutput(
            value.dtype, value.elements * (1 if adds else self._target.replicas), value.shape
        )
        self.nodes.append(Node(None, [value], [total], exchange="sum" if adds else "concat"))
        return self._add(finish, [total], [tensor], [None]).outputs[0]

    def _add_op(self, op: Op, choice: Choice) -> None:
        facts = self._proof.facts
        pairs = zip(op.inputs, choice.wanted, strict=True)
        inputs = [self._get(tensor, to) for tensor, to in pairs if to is not Need.NOTHING]
        build: Callable[..., Any]
        if op.bodies:
            bodies = [_Body(proof, self._target) for proof in choice.bodies]
            build = Loop(op, choice, facts, *bodies) if op.type == "While" else Branches(*bodies)
        elif Need.NOTHING in choice.wanted:
            build = partial(_known, [(facts[tensor], tensor.dtype) for tensor in op.outputs])
        elif Need.SHAPE in choice.wanted:
            build = _bound(kernels.measure, op, list(map(self._proof.made, op.inputs)))
        elif choice.is_split:
            given = [facts[tensor] for tensor in op.inputs]
            build = _bound(kernels.part, op, choice, given, self._target.widened)
        else:
            build = partial(_whole, op)
        if hidden := [tensor for tensor in op.writes if tensor not in op.inputs]:
            build = partial(_between_writes, build, [tensor.held for tensor in hidden])
            inputs = [*(self._get(tensor, None) for tensor in hidden), *inputs]
        splits = choice.is_split or any(
            map(self._proof.made, op.inputs if Need.SHAPE in choice.wanted else ())
        )
        node = self._add(build, inputs, op.outputs, choice.made, is_local=splits)
        node.is_constant = op.type == "Const" or bool(op.inputs and not inputs)
        node.is_local &= op.is_pure
        node.reads, node.writes = (
            [self._get(t, None) for t in each] for each in (op.reads, op.writes)
        )
        node.is_ordered, node.runs_once = op.kept or op.unrepeatable, op.unrepeatable
        draws = not self._target.draws_in_xla and _draws(op)
        node.xla = op.needs_xla or (self._target.xla and not draws)
        for tensor, layout, value in zip(op.outputs, choice.made, node.outputs, strict=True):
            self._values[tensor, layout] = value
        if op.unrepeatable and self._target.replicas > 1:
            self._share_first(op)

    def _share_first(self, op: Op) -> None:
        """Give every replica the first one's results of a stateful op, and its variable writes."""
        for tensor in filter(can_exchange, op.outputs if self._target.apart else ()):
            self._values[tensor, None] = self._joined(tensor, self._values[tensor, None], None)
        for variable in op.writes:
            assert variable.held is not None
            handle, like = self._get(variable, None), variable.held
            self._proof.facts[like] = TensorInfo(None)
            read = self._add(partial(_read, like.dtype), [handle], [like], [None])
            read.reads, read.runs_once = [handle], True
            value = read.outputs[0]
            value = self._joined(like, value, None) if self._target.apart else value
            self._add(_assign, [handle, value], [], []).writes = [handle]

    def _add(
        self,
        build: Callable[..., Any],
        inputs: list[NodeOutput],
        tensors: Sequence[Tensor],
        layouts: Sequence[Layout],
        is_local: bool = False,
    ) -> Node:
        facts = [self._proof.facts[tensor] for tensor in tensors]

        def shaped(at: ReplicaPosition, *given: Any) -> Sequence[tf.Tensor]:
            results = build(at, *given)
            for result, fact, layout in zip(results, facts, layouts, strict=True):
                if result is not None and not result.shape.is_fully_defined():
                    result.set_shape(part_shape(at, fact, layout))
            return results

        outputs = list(map(self._value, tensors, layouts))
        is_local = is_local or any(value.is_local for value in inputs)
        self.nodes.append(Node(shaped, inputs, outputs, is_local=is_local, xla=self._target.xla))
        return self.nodes[-1]

    def _value(self, tensor: Tensor, layout: Layout) -> NodeOutput:
        fact = self._proof.facts[tensor]
        if isinstance(layout, Rows):
            return NodeOutput(
                tensor.dtype, -(-fact.elements // self._target.replicas), is_rows=True
            )
        sizes = [None] if fact.shape is None else [size.constant for size in fact.shape]
        shape: Any = None if None in sizes or layout == Partial("Moments") else tuple(sizes)
        dtype = (
            kernels.term_dtype(tensor.dtype)
            if layout in (SUM, Partial("Moments"))
            else tensor.dtype
        )
        return NodeOutput(
            dtype, fact.elements * (3 if layout == Partial("Moments") else 2) // 2, shape
        )

    def _order_effects(self) -> None:
        """Keep each read and write of a variable, and each other effect, in the step's order."""
        last_write: dict[NodeOutput | None, Node] = {}
        reads: dict[NodeOutput | None, list[Node]] = {}
        for node in self.nodes:
            writes: list[NodeOutput | None] = [*node.writes, *[None] * node.is_ordered]
            node.after += [last_write[v] for v in [*node.reads, *writes] if v in last_write]
            for variable in writes:
                node.after += reads.pop(variable, [])
                last_write[variable] = node
            for variable in node.reads:
                reads.setdefault(variable, []).append(node)

    def _keep_draws_from_xla(self) -> None:
        """Keep seeds outside XLA like their draws, so all draws come before one compiled stage."""
        if self._target.xla:
            before = [each for node in self.nodes if not node.xla for each in node.before()]
            for node in ancestors(before, lambda n: all(v.elements <= 4 for v in n.outputs)):
                node.xla = False


class _Body:
    """The body of a loop or branch, which has no exchanges."""

    def __init__(self, proof: Proof, target: Target) -> None:
        # Its op is compiled whole or not at all, but for the parts that must be.
        lowered = Lowering(proof, Target(widened=target.widened), None)
        self._stages, self._results = stages_of(lowered.nodes, lowered.results), lowered.results
        positions = {tensor: index for index, tensor in enumerate(proof.graph.inputs)}
        self._sources = {value: positions[tensor] for value, (tensor, _) in lowered.sources.items()}

    def __call__(self, at: ReplicaPosition, inputs: dict[int, Any]) -> list[tf.Tensor]:
        known = {value: inputs[index] for value, index in self._sources.items()}
        return run_alone(self._stages, known, at, self._results)


def _bound(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    return lambda at, *tensors: function(at, *arguments, *tensors)


def _whole(op: Op, at: ReplicaPosition, *tensors: Any) -> Sequence[tf.Tensor]:
    return kernels.copy(op, tensors)


def _known(outputs: Sequence[tuple[TensorInfo, tf.DType]], at: ReplicaPosition) -> list[tf.Tensor]:
    return [kernels.known_value(at, *each) for each in outputs]


def _take(layout: Rows, target: Target, at: ReplicaPosition, whole: tf.Tensor) -> list[tf.Tensor]:
    return [target.spread(at.window(layout.count).take(whole, layout), layout.axis)]


def _take_micro_batch(
    layout: Rows, target: Target, at: ReplicaPosition, own: tf.Tensor
) -> list[tf.Tensor]:
    return [target.spread(at.window(layout.count).take_from_replica(own, layout), layout.axis)]


def _read(dtype: tf.DType, at: ReplicaPosition, handle: tf.Tensor) -> list[tf.Tensor]:
    return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)]


def _assign(at: ReplicaPosition, handle: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return []


def _between_writes(
    build: Callable[..., Any], held: Sequence[Any], at: ReplicaPosition, *tensors: Any
) -> Any:
    """Order Python code among the uses of variables that it may assign, unseen by TensorFlow."""
    handles, graph = tensors[: len(held)], tf.compat.v1.get_default_graph()

    def rewrite() -> list[tf.Operation]:
        values = [
            _read(like.dtype, at, handle)[0] for like, handle in zip(held, handles, strict=True)
        ]
        pairs = zip(handles, values, strict=True)
        return [
            tf.raw_ops.AssignVariableOp(resource=handle, value=value) for handle, value in pairs
        ]

    with tf.control_dependencies(rewrite()):
        results = build(at, *tensors[len(held) :])
    with tf.control_dependencies(graph.get_operations()[-1:]):
        rewrite()
    return results


def _draws(op: Op) -> bool:
    inner = (each for body in op.bodies for each in body.all_ops())
    return any(each.type.startswith("Stateless") for each in [op, *inner])
