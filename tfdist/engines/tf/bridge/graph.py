"""A traced step as two functions: one that prepares a batch on the host, and one that XLA takes."""

from __future__ import annotations

import math
import mmap
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from tfdist.engines.tf.bridge import internals
from tfdist.engines.tf.bridge.internals import HloFunction, Rewrite
from tfdist.engines.tf.bridge.rewrites import rewrites_for
from tfdist.engines.tf.graph_demands import host_ops, upstream
from tfdist.engines.tf.programs import trace
from tfdist.errors import XlaRefused
from tfdist.planning.step_checks import mesh_refusal

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_MEASURES = {"Shape", "ShapeN", "Size", "Rank"}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Prepared:
    """A tag on a prepared batch: the graph whose host part made it, and the sizes it measured."""

    graph: StepGraph
    sizes: tuple[Any, ...] = ()


class StepGraph:
    """A traced step, cut into a part for the host and a part that is lowered for the devices.

    `variables` maps the id of each handle that the function captured to its variable.

    `owner` names the layer that an op's name belongs to.
    """

    def __init__(
        self, function: Any, variables: Mapping[int, Any], owner: Callable[[str], str | None]
    ) -> None:
        self._function, self._owner, graph = function, owner, function.graph
        count = len(graph.inputs) - len(function.captured_inputs)
        self._arguments = graph.inputs[:count]
        captured = list(zip(graph.inputs[count:], function.captured_inputs, strict=True))
        self._others = [(inner, outer) for inner, outer in captured if id(outer) not in variables]
        self._handles = [inner for inner, outer in captured if id(outer) in variables]
        self.variables = [variables[id(outer)] for _, outer in captured if id(outer) in variables]
        pairs = zip(self._handles, self.variables, strict=True)
        self.written = [v for h, v in pairs if any(op.type not in _READS for op in h.consumers())]

        results = [
            each for each in tf.nest.flatten(function.structured_outputs) if each is not None
        ]
        if not all(isinstance(each, tf.Tensor) and each.dtype != tf.string for each in results):
            raise XlaRefused(mesh_refusal("it returns text, or a ragged or sparse tensor"))
        self._definition = graph.as_graph_def()
        ends = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
        live = upstream(ends, with_order=True)
        on_host, blocked = host_ops(graph, self._handles, live)
        if blocked:
            raise self._refusal(blocked[0].name, f"XLA has no kernel for {blocked[0].type}")
        self._host_ends, given = list(on_host), {tensor.op for tensor in graph.inputs}
        self._device_ops = upstream(ends, with_order=True, stop=on_host) - given
        read = [
            tensor
            for op in graph.get_operations()
            if op in self._device_ops
            for tensor in op.inputs
        ]
        fed = {t.name: t for t in read if t.op in on_host} if on_host else {}
        names = {tensor.name for tensor in read}
        self._fed = [t for t in self._arguments if t.name in names or not on_host]
        self._fed += [tensor for tensor in fed.values() if tensor.op.type not in _MEASURES]
        self._measured = [tensor for tensor in fed.values() if tensor.op.type in _MEASURES]
        for inner, _ in self._others:
            users = self._device_ops.intersection(inner.consumers())
            if inner.dtype == tf.resource and users:
                raise self._refusal(users.pop().name, "a variable is assigned but never read")
        self._host = self._host_function() if on_host else None
        self._lowered: dict[Any, HloFunction] = {}

    @property
    def has_host_part(self) -> bool:
        return self._host is not None

    def prepare(self, arrays: Sequence[Any]) -> tuple[list[np.ndarray], Prepared]:
        """Run the host's part on a flat batch, and return what the devices' part takes."""
        with tf.device("CPU:0"):
            tensors = [
                tf.convert_to_tensor(a, t.dtype)
                for a, t in zip(arrays, self._arguments, strict=True)
            ]
            fed, sizes = self._host(*tensors) if self._host else (tensors, [])
        known = (size.numpy().tolist() for size in sizes)
        prepared = Prepared(self, tuple(tuple(v) if isinstance(v, list) else v for v in known))
        return [np.asarray(tensor) for tensor in fed], prepared

    def lower(self, arrays: Sequence[Any], sizes: tuple[Any, ...] = ()) -> HloFunction:
        """Lower the devices' part for prepared arrays of these shapes."""
        key = tuple(array.shape for array in arrays), sizes
        if key not in self._lowered:
            specs = [tf.TensorSpec(v.shape, _dtype_of(v)) for v in self.variables]
            specs += [
                tf.TensorSpec(a.shape, t.dtype) for a, t in zip(arrays, self._fed, strict=True)
            ]
            try:
                program = internals.lower(self._device_function(sizes), specs)
            except (ValueError, tf.errors.OpError) as error:
                raise self._explained(str(error)) from error
            if any(-1 in result.shape for result in program.results):
                raise XlaRefused(
                    mesh_refusal("the shape of its result depends on the data's values")
                )
            if program.slides_dynamically:
                raise XlaRefused(
                    mesh_refusal("a window slides along a size that depends on the data")
                )
            if program.is_dynamic:
                shapes = [jax.ShapeDtypeStruct(s.shape, s.dtype.as_numpy_dtype) for s in specs]
                program = internals.padded(program, rewrites_for(None), shapes)
            self._lowered[key] = program
        return self._lowered[key]

    def call(
        self,
        values: Sequence[Any],
        arrays: Sequence[Any],
        sizes: tuple[Any, ...],
        rewrites: Mapping[str, Rewrite],
    ) -> tuple[list[Any], Any]:
        """Inline the step in a JAX trace. Return `written`'s values and the logs or predictions."""
        results = iter(internals.call(self.lower(arrays, sizes), rewrites, *values, *arrays))
        nest = self._function.structured_outputs
        flat = [None if leaf is None else next(results) for leaf in tf.nest.flatten(nest)]
        return list(results), tf.nest.pack_sequence_as(nest, flat)

    def _host_function(self) -> Any:
        inputs, fetched = self._function.graph.inputs, [*self._fed, *self._measured]
        ops = upstream(self._host_ends) - {tensor.op for tensor in inputs}

        def prepare(*arrays: tf.Tensor) -> Any:
            capture = tf.compat.v1.get_default_graph().capture
            given = [*zip(self._arguments, arrays, strict=True)]
            given += [(inner, capture(outer)) for inner, outer in self._others]
            made = self._copy(ops, given, fetched)
            return made[: len(self._fed)], made[len(self._fed) :]

        return trace(prepare, [tf.TensorSpec(t.shape, t.dtype) for t in self._arguments])

    def _device_function(self, sizes: tuple[Any, ...]) -> Callable[..., Any]:
        scratch = list(map(_shape_only_variable, self.variables))
        written = set(map(id, self.written))

        def step(*arguments: tf.Tensor) -> list[tf.Tensor]:
            capture, count = tf.compat.v1.get_default_graph().capture, len(scratch)
            for variable, value in zip(scratch, arguments[:count], strict=True):
                variable.assign(value, read_value=False)
            given = [*zip(self._handles, (capture(v.handle) for v in scratch), strict=True)]
            given += zip(self._fed, arguments[count:], strict=True)
            given += [
                (t, tf.constant(size, t.dtype))
                for t, size in zip(self._measured, sizes, strict=True)
            ]
            given += [
                (inner, tf.constant(outer.numpy()))
                for inner, outer in self._others
                if not self._device_ops.isdisjoint(inner.consumers())
            ]
            results = self._copy(self._device_ops, given, self._function.graph.outputs)
            pairs = zip(self.variables, scratch, strict=True)
            return [*results, *(each.read_value() for v, each in pairs if id(v) in written)]

        return step

    def _copy(
        self,
        ops: Collection[tf.Operation],
        given: Sequence[tuple[tf.Tensor, tf.Tensor]],
        fetched: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        """Build these ops again in the graph that is being traced, on the `given` inputs."""
        names, known = {op.name for op in ops}, {old.name: new for old, new in given}
        part = tf.compat.v1.GraphDef(
            library=self._definition.library, versions=self._definition.versions
        )
        part.node.extend(node for node in self._definition.node if node.name in names)
        for node in part.node:
            node.input[:] = [each for each in node.input if each[0] != "^" or each[1:] in names]
            node.device = ""
            node.attr.pop("_class", None)
        read = {tensor.name for op in ops for tensor in op.inputs}
        wanted = [tensor.name for tensor in fetched if tensor.name not in known]
        made = tf.graph_util.import_graph_def(
            part,
            {name: tensor for name, tensor in known.items() if name in read},
            wanted,
            name="step",
        )
        known |= zip(wanted, made or (), strict=True)
        return [known[tensor.name] for tensor in fetched]

    def _explained(self, message: str) -> XlaRefused:
        nodes = re.findall(r"\{\{node (?:step/)?([^}]+)\}\}", message)
        cause = message.removeprefix("Failed getting HLO text: ").strip("' ").partition("{{")[0]
        name = next(filter(self._owner, nodes), "")
        return self._refusal(name, " ".join(cause.split())[:300].rstrip(" .["))

    def _refusal(self, op_name: str, cause: str) -> XlaRefused:
        owner = self._owner(op_name) or "the loss, a metric, the optimizer or the model's own step"
        return XlaRefused(mesh_refusal(f"in {owner}, {cause}"))


def _dtype_of(variable: Any) -> tf.DType:
    return tf.as_dtype(variable.dtype)


def _shape_only_variable(like: Any) -> tf.Variable:
    """Make a variable on untouched memory pages, since XLA needs only its shape."""
    dtype, shape = _dtype_of(like), list(like.shape)
    with tf.device("CPU:0"):
        if (size := math.prod(shape) * dtype.size) < mmap.PAGESIZE or dtype.size == 1:
            return tf.Variable(tf.zeros(shape, dtype))
        pages = np.frombuffer(mmap.mmap(-1, size), np.uint8).reshape(*shape, dtype.size)
        return tf.Variable(
            tf.bitcast(tf.experimental.dlpack.from_dlpack(pages.__dlpack__()), dtype)
        )
