"""The model's own step, traced as for one device, and the proofs of how it can be split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines import reuse
from tfdist.engines.tf.placement import held_state
from tfdist.engines.tf.programs import Specs, batch_from, nesting_of, rows_of, trace
from tfdist.engines.tf.scopes import as_on_one_device
from tfdist.model.calls import Mode, keras_step
from tfdist.model.internals import all_layers, all_optimizers
from tfdist.model.rows.fusions import fuse
from tfdist.model.rows.graph import Tensor, read_graph
from tfdist.model.rows.inference import merged
from tfdist.model.rows.layouts import Rows, TensorInfo
from tfdist.model.rows.proof import Proof, can_exchange, prove
from tfdist.model.rows.sizes import ANY_ROWS, Size
from tfdist.model.watching import calls_watched, name_of


class Owners:
    """A `calls_watched` hook that records each layer's name scope, so that messages can name it."""

    def __init__(self, model: keras.Model) -> None:
        self._by_scope = {each.name: "the optimizer" for each in all_optimizers(model)}

    def __call__(self, layer: keras.Layer, call: Callable[[], Any], arguments: Any) -> Any:
        self._by_scope[tf.get_current_name_scope()] = name_of(layer)
        return call()

    def of(self, op_name: str) -> str | None:
        """Name the layer or optimizer that an op or its gradient belongs to."""
        scopes = [scope for scope in op_name.split("/") if scope != "gradient_tape"]
        paths = ("/".join(scopes[:depth]) for depth in range(len(scopes) - 1, 0, -1))
        return next((self._by_scope[path] for path in paths if path in self._by_scope), None)


class Trace:
    """A step's one-device graph and its proofs. It outlives a call, so must not hold the model."""

    def __init__(
        self, model: keras.Model, mode: Mode, like: Batch, specs: Specs, xla: bool
    ) -> None:
        self.owners = Owners(model)
        present = [spec for spec in specs if spec is not None]
        build = batch_from(like, specs)
        with as_on_one_device(model), calls_watched(all_layers(model), self.owners):
            # It also keeps alive the Python functions that the graph calls.
            self._function = trace(lambda *a: keras_step(model, mode, build(a)), present, xla)
        traced = self._function.graph
        self.graph = read_graph(traced)
        fuse(self.graph)
        count = len(traced.inputs) - len(traced.captures)
        self.arguments = self.graph.inputs[:count]
        self.captures = dict(zip(self.graph.inputs[count:], traced.external_captures, strict=True))
        by_handle = {id(variable.handle): variable for variable in traced.variables}
        self.variables = {t: by_handle[id(each)] for t, each in self.captures.items() if t.held}
        self._note_python_writes()
        self._proofs: dict[Any, Proof] = {}

    @property
    def has_control_flow(self) -> bool:
        return any(op.bodies for op in self.graph.ops)

    def proof(self, specs: Specs, rows: int | None, by_row: Sequence[bool]) -> Proof:
        """Prove a split for batches like `specs`, whose arrays marked `by_row` share their rows.

        `rows` is their number, or None for any number from 2 up.
        """
        key = specs, rows, tuple(by_row)
        if key not in self._proofs:
            facts = [TensorInfo(merged(tensor, None)) for tensor in self.graph.inputs]
            arguments = iter(enumerate(self.arguments))
            for spec, marked in zip(filter(None, specs), by_row, strict=True):
                for part in tf.nest.flatten(spec, expand_composites=True):
                    index, tensor = next(arguments)
                    facts[index] = _argument(tensor, part, rows, marked and part is spec)
            self._proofs[key] = prove(self.graph, facts)
        return self._proofs[key]

    def results(self, tensors: Sequence[tf.Tensor]) -> Any:
        """Nest the graph's outputs as the step did."""
        nest, given = self._function.structured_outputs, iter(tensors)
        leaves = tf.nest.flatten(nest, expand_composites=True)
        flat = [None if leaf is None else next(given) for leaf in leaves]
        return tf.nest.pack_sequence_as(nest, flat, expand_composites=True)

    def _note_python_writes(self) -> None:
        """Mark Python ops as writing the state that the graph only reads, such as a gate."""
        written = {each for op in self.graph.ops if not op.unrepeatable for each in op.writes}
        state = [
            tensor
            for tensor, variable in self.variables.items()
            if not (variable.trainable or tensor in written)
        ]
        for op in self.graph.ops:
            inside = (each for body in op.bodies for each in body.all_ops())
            if any(each.type in ("EagerPyFunc", "PyFunc") for each in [op, *inside]):
                op.writes = list(dict.fromkeys([*op.writes, *state]))


def traced_step(
    model: keras.Model, mode: Mode, like: Batch, specs: Specs, xla: bool, purpose: str = "running"
) -> Trace:
    """Trace the step, or return its cached trace. Only control flow differs under XLA."""
    state = held_state(model, mode)

    def recall(for_xla: bool) -> Trace | None:
        return reuse.recall(model, mode, (purpose, nesting_of(like), specs, for_xla), state)

    found = recall(xla)
    if found is None and ((found := recall(not xla)) is None or found.has_control_flow):
        found = Trace(model, mode, like, specs, xla)
        # A first trace may have made variables.
        reuse.keep(
            model, mode, (purpose, nesting_of(like), specs, xla), found, held_state(model, mode)
        )
    return found


def _argument(tensor: Tensor, spec: tf.TensorSpec, rows: int | None, by_row: bool) -> TensorInfo:
    if spec.shape.rank is None:
        return TensorInfo(None, varies=True)
    shape = [None if size is None else Size(size) for size in spec.shape]
    if not (by_row and shape):
        return TensorInfo(tuple(shape), varies=True)
    count = ANY_ROWS if rows is None else Size(rows, (), batched=True)
    first = shape[0] = (shape[0] or count).as_batched()
    layout = Rows(0, count if first.over(count) else first)
    return TensorInfo(tuple(shape), layout=layout if can_exchange(tensor) else None, varies=True)


def arrays_by_row(specs: Specs, static: bool) -> tuple[bool, ...]:
    """Return which arrays can be split by rows. Unless `static`, they must have as many rows."""
    rows = rows_of(specs)
    leading = [spec.shape[0] if spec.shape.rank else 0 for spec in specs if spec is not None]
    return tuple(rows > 1 and (size > 1 if static else size == rows) for size in leading)
