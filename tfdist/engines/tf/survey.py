"""Tracing a step without running it, to build the model and see what the step contains."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf.graph_checks import Checks, find_checks
from tfdist.engines.tf.graph_demands import LayerSpans, find_demands
from tfdist.engines.tf.programs import Specs, trace
from tfdist.model.calls import (
    Mode,
    build_optimizer,
    call_model,
    has_own_step,
    keras_step,
)
from tfdist.model.internals import all_layers
from tfdist.model.lazy_tf import tf_variable_of
from tfdist.model.outputs import checked_loss
from tfdist.model.refusal import DATA_ERRORS, refusal
from tfdist.model.state import state_of
from tfdist.model.watching import calls_watched
from tfdist.planning.reasons import Reason, Why
from tfdist.planning.step_checks import DeviceRequirements

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_UNSEEDED_OPS = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"}
_UNSEEDED_OPS |= {"RandomShuffle", "RandomGamma", "RandomPoissonV2", "Multinomial"}
_CONVOLUTION_OP = re.compile(r"(Depthwise)?Conv(\d|$)")
_STRING = tf.string.as_datatype_enum


@dataclass
class GraphSurvey:
    op_types: frozenset[str] = frozenset()
    has_text: bool = False
    has_ragged_or_sparse: bool = False
    checks: Checks = field(default_factory=Checks)
    # Whether a gradient may pass through a max or a min over an axis.
    trains_through_extreme: bool = False
    untracked: list[tf.Variable] = field(default_factory=list)
    # The layers that the host would run for a mesh.
    host_layers: tuple[str, ...] = ()

    @property
    def untracked_by_name(self) -> dict[str, tf.Variable]:
        return {f"untracked {index}": variable for index, variable in enumerate(self.untracked)}

    @property
    def has_convolutions(self) -> bool:
        return any(map(_CONVOLUTION_OP.match, self.op_types))

    @property
    def calls_python(self) -> bool:
        return bool(self.op_types & _PYTHON_OPS)

    @property
    def uses_tf_random(self) -> bool:
        return bool(self.op_types & _UNSEEDED_OPS)

    @property
    def xla_obstacle(self) -> Reason | None:
        if self.calls_python:
            return Why.CALLS_PYTHON()
        if self.has_text:
            return Why.HANDLES_TEXT()
        if self.has_ragged_or_sparse:
            return Why.RAGGED_OR_SPARSE()
        if self.uses_tf_random:
            return Why.TF_RANDOM()
        if self.op_types & {"CheckNumerics", "CheckNumericsV2"}:
            return Why.CHECKS_NUMERICS()
        return None


def survey_step(
    model: keras.Model,
    mode: Mode,
    example: Batch,
    specs: Specs,
    prefix: str,
    demands: DeviceRequirements | None,
    on_mesh: bool = False,
) -> GraphSurvey:
    """Trace the step and report what it contains. This creates variables, and changes none.

    `specs` describes the flattened example. What the step needs from its device is added to
    `demands`, unless that is None.
    """
    watched: list[LayerSpans] = []
    failures: list[Exception] = []
    surveys: list[GraphSurvey] = []

    def step(leaves: list[Any]) -> None:
        batch = tf.nest.pack_sequence_as(example, leaves)
        watched.append(LayerSpans(tf.compat.v1.get_default_graph()))
        try:
            with calls_watched(all_layers(model) if demands else [], watched[-1]):
                surveys.append(_survey_batch(model, mode, batch, prefix))
        except Exception as error:
            # Raised once the trace has ended, or variables made so far would never get values.
            failures.append(error)

    graph = trace(step, [list(specs)]).graph
    nodes = list(_all_nodes(graph))
    if any(node.op == "Cast" and node.attr["SrcT"].type == _STRING for node in nodes):
        failures.append(ValueError("text is used as a number"))  # would fail only once it ran
    for failure in failures:
        blames_data = isinstance(failure, (*DATA_ERRORS, tf.errors.OpError))
        raise refusal(model, example, prefix, failure) if blames_data else failure
    survey = surveys[-1]  # a trace that makes variables is run twice
    if demands:
        find_demands(graph, watched[-1], demands, on_mesh)
        survey.host_layers = tuple(demands.on_host)
    survey.op_types = frozenset(node.op for node in nodes)
    # In a nested function or a custom step, any max or min is assumed to reach the loss.
    unfollowed = nodes if has_own_step(model, mode) else nodes[len(graph.get_operations()) :]
    survey.trains_through_extreme |= any(map(_is_extreme, unfollowed))
    survey.untracked = _untracked_variables(graph, model)
    return survey


def _survey_batch(model: keras.Model, mode: Mode, batch: Batch, prefix: str) -> GraphSurvey:
    survey, training = GraphSurvey(), mode == "train"
    ops_so_far = tf.compat.v1.get_default_graph().get_operations
    outputs = None
    if has_own_step(model, mode):
        keras_step(model, mode, batch)
        checked = ops_so_far()
    else:
        outputs = call_model(model, batch.x, training)
        checked = ops_so_far()
        if mode != "predict":
            loss = checked_loss(model, batch, outputs, training, prefix)
            checked = ops_so_far()
            survey.trains_through_extreme = _depends_on_extreme(loss)
            model.compute_metrics(batch.x, batch.y, outputs, sample_weight=batch.weights)

    survey.checks = find_checks(checked, dict(batch.named_arrays()))
    tensors = [*batch.arrays(), *keras.tree.flatten(outputs)]
    survey.has_text = any(getattr(tensor, "dtype", None) == tf.string for tensor in tensors)
    if any(isinstance(tensor, tf.RaggedTensor | tf.SparseTensor) for tensor in tensors):
        survey.has_ragged_or_sparse = True
    return survey


def build_in_scope(model: keras.Model, mode: Mode, example: Batch, specs: Specs) -> None:
    """Make the variables that a model from a strategy's scope lacks, as distributed ones.

    Whatever fails here fails again in the survey, which explains it.
    """
    strategy = model.distribute_strategy

    def score(leaves: list[Any]) -> None:
        batch = tf.nest.pack_sequence_as(example, leaves)
        with suppress(*DATA_ERRORS, tf.errors.OpError):
            predictions = call_model(model, batch.x, mode == "train")
            if mode != "predict":
                checked_loss(model, batch, predictions, mode == "train", prefix="")
                model.compute_metrics(batch.x, batch.y, predictions, sample_weight=batch.weights)

    def run_own_step(leaves: list[Any]) -> None:
        with suppress(*DATA_ERRORS, tf.errors.OpError):
            strategy.run(lambda: keras_step(model, mode, tf.nest.pack_sequence_as(example, leaves)))

    with strategy.scope():
        # A trace cannot make distributed variables; these scopes put that off until they end.
        with keras.StatelessScope(), keras.SymbolicScope():
            trace(score, [list(specs)])
        if mode == "train":
            build_optimizer(model)
        if has_own_step(model, mode):
            trace(run_own_step, [list(specs)])  # only it knows what other optimizers are for


def _untracked_variables(graph: tf.Graph, model: keras.Model) -> list[tf.Variable]:
    values = [tf_variable_of(variable) for variable in state_of(model, "train").values()]
    known = {id(each) for value in values for each in [value, *getattr(value, "values", ())]}
    return [variable for variable in graph.variables if id(variable) not in known]


def _is_extreme(node: Any) -> bool:
    return node.op in ("Max", "Min") and tf.as_dtype(node.attr["T"].type).is_floating


def _depends_on_extreme(loss: tf.Tensor) -> bool:
    pending, seen = [tf.convert_to_tensor(loss).op], set()
    while pending:
        op = pending.pop()
        if op not in seen and op.type != "StopGradient":
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return any(op.type in ("Max", "Min") for op in seen)


def _all_nodes(graph: tf.Graph) -> Iterator[Any]:
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def
