"""What a traced step asks of its device, by the layer that asks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.framework import kernels

from tfdist.model.watching import name_of
from tfdist.planning.step_checks import Demands

# XLA has no kernel for these, and needs none.
_BOOKKEEPING = ("Placeholder", "VarHandleOp", "Optional", "DisableCopyOnRead")
_SIZED_BY_VALUES = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition"}


class _Span(NamedTuple):
    """One call of a layer."""

    culprit: str
    ops: range  # their positions in the graph
    inputs: list[Any]
    outputs: list[Any]


class LayerSpans:
    """For `calls_watched`: notes which ops each layer adds to a graph. Inner layers come first."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self.spans: list[_Span] = []

    def __call__(self, layer: keras.Layer, call: Callable[[], Any], arguments: Any) -> Any:
        first = self._graph.version
        outputs = call()
        tensors = tf.nest.flatten(arguments), tf.nest.flatten(outputs)
        self.spans.append(_Span(name_of(layer), range(first, self._graph.version), *tensors))
        return outputs


def find_demands(graph: tf.Graph, watched: LayerSpans, demands: Demands) -> None:
    """Adds to `demands`."""
    library = {f.signature.name: f for f in graph.as_graph_def().library.function}
    owners = {op: span for span in reversed(watched.spans) for op in span.ops}
    for position, op in enumerate(graph.get_operations()):
        span = owners.get(position)
        culprit = span.culprit if span else "the loss, a metric or the model's own step"
        for node in _with_called_nodes(op.node_def, library):
            if _forces_xla(node):
                demands.forced_xla = demands.forced_xla or culprit
            if node.op not in library and not _has_xla_kernel(node.op):
                ops = demands.uncompilable.setdefault(culprit, [])
                ops += [node.op] * (node.op not in ops)
            if span and node.op in _SIZED_BY_VALUES and any(map(_is_dynamic, span.outputs)):
                demands.dynamic_shape = demands.dynamic_shape or culprit
    demands.text = _first_with(watched, _is_text) or demands.text
    demands.ragged = _first_with(watched, _is_ragged_or_sparse) or demands.ragged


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
    """XLA registers its kernels at its first use, which the probe of the hardware was."""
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
