"""Finding what a traced step needs from its device, and which layer needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.framework import kernels

from tfdist.model.watching import name_of
from tfdist.planning.step_checks import DeviceRequirements

# XLA has no kernel for these, and needs none.
_BOOKKEEPING = ("Placeholder", "VarHandleOp", "Optional", "DisableCopyOnRead")
# The bridge traces the step with others in their place.
_REPLACED_ON_A_MESH = ("CudnnRNN", "RandomGamma")
_SIZED_BY_VALUES = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition"}


class _Span(NamedTuple):
    """One call of a layer."""

    culprit: str
    ops: range  # their positions in the graph
    inputs: list[Any]
    outputs: list[Any]


class LayerSpans:
    """A `calls_watched` hook that records the ops each layer adds. Inner layers come first."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self.spans: list[_Span] = []

    def __call__(self, layer: keras.Layer, call: Callable[[], Any], arguments: Any) -> Any:
        first = self._graph.version
        outputs = call()
        tensors = tf.nest.flatten(arguments), tf.nest.flatten(outputs)
        self.spans.append(_Span(name_of(layer), range(first, self._graph.version), *tensors))
        return outputs


def find_demands(
    graph: tf.Graph, watched: LayerSpans, demands: DeviceRequirements, on_mesh: bool
) -> None:
    """Add the graph's needs to `demands`. On a mesh, ops that only prepare a batch run on host."""
    library = _library(graph)
    owners = {op: span for span in reversed(watched.spans) for op in span.ops}
    state = {id(variable.handle) for variable in graph.variables}
    handles = [inner for outer, inner in graph.captures if id(outer) in state]
    on_host = host_ops(graph, handles, set(graph.get_operations()))[0] if on_mesh else set()
    for position, op in enumerate(graph.get_operations()):
        span = owners.get(position)
        culprit = span.culprit if span else "the loss, a metric or the model's own step"
        if op in on_host:
            demands.on_host += [culprit] * (span is not None and culprit not in demands.on_host)
            continue
        for node in _with_called_nodes(op.node_def, library):
            if _forces_xla(node):
                demands.forced_xla = demands.forced_xla or culprit
            has_stand_in = on_mesh and node.op.startswith(_REPLACED_ON_A_MESH)
            if not (node.op in library or has_stand_in or _has_xla_kernel(node.op)):
                ops = demands.uncompilable.setdefault(culprit, [])
                ops += [node.op] * (node.op not in ops)
            if span and node.op in _SIZED_BY_VALUES and any(map(_is_dynamic, span.outputs)):
                demands.dynamic_shape = demands.dynamic_shape or culprit
    demands.text = _first_with(watched, _is_text) or demands.text
    demands.ragged = _first_with(watched, _is_ragged_or_sparse) or demands.ragged


def host_ops(
    graph: tf.Graph, variables: Sequence[tf.Tensor], among: Collection[tf.Operation]
) -> tuple[set[tf.Operation], list[tf.Operation]]:
    """Return the ops that XLA cannot run: those that read only the batch, and then the others.

    The first can run on the host, ahead of the step. `variables` are the captured handles.
    """
    library, from_state = _library(graph), {tensor.op for tensor in variables}
    given = {tensor.op for tensor in graph.inputs}
    from_batch, preparing, blocked = set(given), set(), []
    for op in graph.get_operations():
        for sources in (from_state, from_batch):
            if any(tensor.op in sources for tensor in op.inputs):
                sources.add(op)
        if op in given or op not in among or op.type.startswith(_REPLACED_ON_A_MESH):
            continue
        # XLA takes the constant text of an assertion, and drops it.
        reads_text = any(t.dtype == tf.string and t.op in from_batch for t in op.inputs)
        kinds = {node.op for node in _with_called_nodes(op.node_def, library)} - library.keys()
        kinds = {kind for kind in kinds if not kind.startswith(_REPLACED_ON_A_MESH)}
        if reads_text or not all(map(_has_xla_kernel, kinds)):
            # Python code may read any variable, unseen by the graph.
            reads_state = op in from_state or any("PyFunc" in kind for kind in kinds)
            blocked.append(op) if reads_state else preparing.add(op)
        elif op not in from_state and _counts_into_unknown_bins(op):
            preparing.add(op)
    return preparing, blocked


def upstream(
    ends: Iterable[tf.Operation], with_order: bool = False, stop: Collection[tf.Operation] = ()
) -> set[tf.Operation]:
    """Return `ends` and their ancestors, short of `stop`. `with_order` adds control edges."""
    pending, found = list(ends), set()
    while pending:
        if (op := pending.pop()) not in found and op not in stop:
            found.add(op)
            pending += [
                *(tensor.op for tensor in op.inputs),
                *(op.control_inputs if with_order else ()),
            ]
    return found


def _counts_into_unknown_bins(op: tf.Operation) -> bool:
    return op.type.endswith("Bincount") and tf.get_static_value(op.inputs[1]) is None


def _library(graph: tf.Graph) -> dict[str, Any]:
    return {function.signature.name: function for function in graph.as_graph_def().library.function}


def _with_called_nodes(node: Any, library: Mapping[str, Any]) -> Iterator[Any]:
    yield node
    functions = [f for value in node.attr.values() for f in (value.func, *value.list.func)]
    for name in [node.op, *(function.name for function in functions)]:
        for inner in library[name].node_def if name in library else ():
            yield from _with_called_nodes(inner, library)


def _forces_xla(node: Any) -> bool:
    jitted = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    return bool(jitted or node.op.startswith("Xla"))  # such an op has no other kernel


@functools.cache
def _has_xla_kernel(op: str) -> bool:
    """Return whether XLA can compile an op.

    XLA registers its kernels at its first use, which the hardware probe has already made.
    """
    devices = [kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel]
    return op.startswith(_BOOKKEEPING) or any(device.endswith("_JIT") for device in devices)


def _first_with(watched: LayerSpans, test: Callable[[Any], bool]) -> str | None:
    found = (span for span in watched.spans if any(map(test, span.inputs + span.outputs)))
    return next((span.culprit for span in found), None)


def _is_text(value: Any) -> bool:
    return tf.is_tensor(value) and value.dtype == tf.string


def _is_ragged_or_sparse(value: Any) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor)


def _is_dynamic(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not value.shape.is_fully_defined()
