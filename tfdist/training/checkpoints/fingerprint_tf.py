"""Feeding the graph of a TensorFlow training step into an `OpDigest`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.engines.tf.programs import batch_from, batch_specs, trace
from tfdist.engines.tf.scopes import as_on_one_device
from tfdist.engines.tf.tensors import to_tensor
from tfdist.model.calls import keras_step
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.state import state_of

if TYPE_CHECKING:
    from tfdist.training.checkpoints.op_digest import OpDigest

# These compute nothing, and their messages hold the names of layers.
_REPORTING_OPS = {"Assert", "PrintV2", "StringFormat", "NoOp"}
# These differ from one process to the next.
_NAMING_ATTRIBUTES = {"shared_name", "debug_name", "token", "seed", "seed2", "message"}
_NAMING_ATTRIBUTES |= {"config_proto", "api_implements", "api_preferred_device"}


def platform() -> str:
    """Return "GPU" or "CPU". Keras traces some layers differently when there is a GPU."""
    return "GPU" if tf.config.list_logical_devices("GPU") else "CPU"


def hash_step(model: keras.Model, example: Batch, listing: OpDigest) -> None:
    tensors = example.map(lambda a: to_tensor(a) if isinstance(a, np.ndarray) else a)
    specs = batch_specs(Block(tensors))
    build, present = batch_from(example, specs), [spec for spec in specs if spec is not None]
    with as_on_one_device(model):
        graph = trace(lambda *arrays: keras_step(model, "train", build(arrays)), present).graph
        names = {id(tf_variable_of(v).handle): name for name, v in state_of(model, "train").items()}
    for captured in graph.external_captures:
        if captured.dtype in (tf.resource, tf.variant):
            listing.note(names.get(id(captured)))
        else:
            listing.constant(captured.numpy())
    definition = graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}
    _list_nodes(definition.node, [], [tensor.name for tensor in graph.outputs], functions, listing)


def _list_nodes(
    nodes: Sequence[Any],
    arguments: list[str],
    results: Iterable[str],
    functions: Mapping[str, Any],
    listing: OpDigest,
) -> None:
    def is_text(node: Any) -> bool:
        return bool(node.op == "Const" and node.attr["dtype"].type == tf.string.as_datatype_enum)

    def sources(names: Iterable[str]) -> list[tuple[int | None, str]]:
        parts = (name.partition(":") for name in names if not name.startswith("^"))
        return [(positions.get(node), output) for node, _, output in parts]

    nodes = [node for node in nodes if node.op not in _REPORTING_OPS]
    read = {name.partition(":")[0] for node in nodes for name in node.input}
    nodes = [node for node in nodes if node.name in read or not is_text(node)]
    positions = {name: at for at, name in enumerate([*arguments, *(node.name for node in nodes)])}
    for node in nodes:
        if node.op == "Const":
            listing.constant(tf.make_ndarray(node.attr["value"].tensor))
            continue
        listing.op(node.op, sources(node.input))
        for name, value in sorted(node.attr.items()):
            if name.startswith("_") or name in _NAMING_ATTRIBUTES:
                continue
            called = [value.func] if value.HasField("func") else value.list.func
            listing.note(name, None if called else value.SerializeToString(deterministic=True))
            for body in (functions[each.name] for each in called if each.name in functions):
                inputs = [argument.name for argument in body.signature.input_arg]
                outputs = [body.ret[argument.name] for argument in body.signature.output_arg]
                _list_nodes(body.node_def, inputs, outputs, functions, listing)
    listing.note(sources(results))
