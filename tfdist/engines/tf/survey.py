"""A trace of the step that never runs: it builds the model and shows what the step contains."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf.programs import trace
from tfdist.errors import InputError, TfdistError
from tfdist.model.calls import (
    Mode,
    build_optimizer,
    call_model,
    compute_loss,
    has_own_step,
    keras_step,
)
from tfdist.model.inputs import explain_mismatch
from tfdist.model.outputs import Outputs, reads_own_targets

# What a model raises at data that does not suit it.
DATA_ERRORS = (ValueError, TypeError, LookupError, tf.errors.OpError)

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_UNSEEDED_OPS = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"}
_UNSEEDED_OPS |= {"RandomShuffle", "RandomGamma", "RandomPoissonV2", "Multinomial"}
_CONVOLUTION_OP = re.compile(r"(Depthwise)?Conv(\d|$)")
_STRING = tf.string.as_datatype_enum


@dataclass(frozen=True, kw_only=True)
class Survey:
    op_types: frozenset[str] = frozenset()
    has_text: bool = False
    has_ragged_or_sparse: bool = False
    has_weights_in_custom_gradient: bool = False
    # For each trainable weight, the dtype in which its gradient is computed; None if it has none.
    gradient_dtypes: tuple[tf.DType | None, ...] = ()

    @property
    def has_convolutions(self) -> bool:
        return any(_CONVOLUTION_OP.match(op_type) for op_type in self.op_types)

    @property
    def has_outside_effects(self) -> bool:
        """Whether running the model changes something that a stateless scope cannot hold back."""
        return bool(self.op_types & (_PYTHON_OPS | _UNSEEDED_OPS | {"PrintV2"}))

    @property
    def xla_obstacle(self) -> str | None:
        if self.op_types & _PYTHON_OPS:
            return "the step calls Python"
        if self.has_text:
            return "the step handles text"
        if self.has_ragged_or_sparse:
            return "the step has ragged or sparse tensors"
        if self.op_types & _UNSEEDED_OPS:
            return "it would ignore the seeds of tf.random"
        if self.op_types & {"CheckNumerics", "CheckNumericsV2"}:
            return "it would skip tf.debugging.check_numerics"
        return None


def survey_step(
    model: keras.Model, mode: Mode, example: Batch, specs: Any, prefix: str, gradients: bool
) -> Survey:
    """`specs` describes the flattened example. Creates variables, and changes none."""
    failures: list[Exception] = []
    outputs: list[Any] = []
    gradient_dtypes: list[tf.DType | None] = []

    def step(leaves: list[Any]) -> None:
        batch = tf.nest.pack_sequence_as(example, leaves)
        try:
            if has_own_step(model, mode):
                keras_step(model, mode, batch)
                return
            predictions = call_model(model, batch.x, mode == "train")
            outputs[:] = keras.tree.flatten(predictions)
            if mode != "predict":
                loss = _score(model, batch, predictions, mode == "train", prefix)
                if gradients and mode == "train":
                    gradient_dtypes[:] = _gradient_dtypes(loss, model.trainable_weights)
        except Exception as error:
            # Raised once the trace has ended, or variables made so far would never get values.
            failures.append(error)

    graph = trace(step, [list(specs)]).graph
    nodes = list(_all_nodes(graph))
    if any(node.op == "Cast" and node.attr["SrcT"].type == _STRING for node in nodes):
        failures.append(ValueError("text is used as a number"))  # would fail only once it ran
    if failures:
        raise refusal(model, example, prefix, failures[0])
    return Survey(
        op_types=frozenset(node.op for node in nodes),
        has_text=any(getattr(spec, "dtype", None) == tf.string for spec in specs)
        or any(getattr(output, "dtype", None) == tf.string for output in outputs),
        has_ragged_or_sparse=any(
            isinstance(value, tf.RaggedTensor | tf.SparseTensor)
            for value in [*example.arrays(), *outputs]
        ),
        has_weights_in_custom_gradient=any(map(_wraps_weights, graph.get_operations())),
        gradient_dtypes=tuple(gradient_dtypes),
    )


def build_in_scope(model: keras.Model, mode: Mode, example: Batch, specs: Any) -> None:
    """Make the variables that a model from a strategy's scope lacks, as distributed ones.

    Whatever fails here fails again in the survey, which explains it.
    """
    strategy = model.distribute_strategy

    def score(leaves: list[Any]) -> None:
        batch = tf.nest.pack_sequence_as(example, leaves)
        with suppress(Exception):
            predictions = call_model(model, batch.x, mode == "train")
            if mode != "predict":
                _score(model, batch, predictions, mode == "train", prefix="")

    def run_own_step(leaves: list[Any]) -> None:
        with suppress(Exception):
            strategy.run(lambda: keras_step(model, mode, tf.nest.pack_sequence_as(example, leaves)))

    with strategy.scope():
        # A trace cannot make distributed variables; these scopes put that off until they end.
        with keras.StatelessScope(), keras.SymbolicScope():
            trace(score, [list(specs)])
        if mode == "train":
            build_optimizer(model)
        if has_own_step(model, mode):
            trace(run_own_step, [list(specs)])  # only it knows what other optimizers are for


def refusal(model: keras.Model, example: Batch, prefix: str, error: Exception) -> Exception:
    """What to raise when the model has failed on its first batch."""
    if isinstance(error, TfdistError) or not isinstance(error, DATA_ERRORS):
        return error
    shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in example.named_arrays())
    explained = explain_mismatch(model, example, prefix) or InputError(
        f"The model fails on the first batch of the {prefix}data, whose shapes are {shapes}. "
        f"Compare them with the model's inputs, outputs and losses. Keras says: {error}"
    )
    explained.__cause__ = error
    return explained


def _score(model: keras.Model, batch: Batch, predictions: Any, training: bool, prefix: str) -> Any:
    if not reads_own_targets(model):
        # Only now are the names of a subclassed model's outputs known.
        Outputs(model, predictions).align(batch, prefix)
    loss = compute_loss(model, batch, predictions, training)
    model.compute_metrics(batch.x, batch.y, predictions, sample_weight=batch.weights)
    return loss


def _gradient_dtypes(loss: tf.Tensor, weights: list[keras.Variable]) -> list[tf.DType | None]:
    def computed_in(gradient: Any) -> tf.DType | None:
        if not isinstance(gradient, tf.Tensor):
            return None if gradient is None else gradient.dtype
        terms = gradient.op.inputs if gradient.op.type == "AddN" else [gradient]
        return next((t.op.inputs[0].dtype for t in terms if t.op.type == "Cast"), gradient.dtype)

    # Outside its scope, a distributed variable is read from its first copy.
    variables = [getattr(weight.value, "values", [weight.value])[0] for weight in weights]
    return list(map(computed_in, tf.gradients(loss, variables))) if variables else []


def _all_nodes(graph: tf.Graph) -> Iterator[Any]:
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def _wraps_weights(op: tf.Operation) -> bool:
    """Whether this is a `tf.custom_gradient` or `keras.remat` that found variables in its body."""
    return (
        op.type == "IdentityN"
        and "_gradient_op_type" in op.node_def.attr
        and any(tensor.op.type == "ReadVariableOp" for tensor in op.inputs)
    )
