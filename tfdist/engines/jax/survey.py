"""Tracing a step without running it, to build the model and see what the step contains."""

from __future__ import annotations

import inspect
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import keras
from jax.extend.core import Literal

from tfdist.data.batch import Batch
from tfdist.data.limits import Limit
from tfdist.engines.jax.equations import CARRIERS, all_equations
from tfdist.engines.jax.kernels import refuse_splash_attention
from tfdist.engines.jax.steps import flat_state, stateless_step
from tfdist.errors import CheckError, Finding
from tfdist.model.calls import Mode, call_model, has_own_step
from tfdist.model.outputs import checked_loss
from tfdist.model.refusal import DATA_ERRORS, model_errors, refusal
from tfdist.planning.step_checks import OR_TENSORFLOW


@dataclass
class JaxprSurvey:
    has_convolutions: bool = False
    limits: list[Limit] = field(default_factory=list)


def survey_step(
    model: keras.Model, mode: Mode, example: Batch, placed: Batch, prefix: str, eager: bool
) -> JaxprSurvey:
    """Trace the step and report what it contains. This creates variables, and changes none.

    `placed` is the example on the device.
    """
    _require_stateless_step(model, mode)

    scope = keras.StatelessScope(collect_losses=True)

    def score(batch: Batch) -> None:
        outputs = call_model(model, batch.x, mode == "train")
        if not has_own_step(model, mode):
            _refuse_updated_metrics(model, scope)
        if mode != "predict":
            checked_loss(model, batch, outputs, mode == "train", prefix)
            model.compute_metrics(batch.x, batch.y, outputs, sample_weight=batch.weights)

    def build() -> Any:
        # The scope gives new variables their values as it ends, which must be outside the trace.
        with scope, keras.SymbolicScope():
            return score(placed) if eager else jax.make_jaxpr(score)(placed)

    try:
        if has_own_step(model, mode):
            with suppress(*model_errors()):  # such a model need not even have a `call`
                build()
            traced = _trace_own_step(model, mode, placed, eager)
        else:
            traced = build()
    except model_errors(RuntimeError) as error:
        _refuse_tensorflow_calls(error)
        if not isinstance(error, DATA_ERRORS):
            raise
        raise refusal(model, example, prefix, error)  # noqa: B904  # it sets its own cause
    if mode == "train":
        _build_optimizer(model)
    if traced is None:
        return JaxprSurvey()
    refuse_splash_attention(traced.jaxpr)
    primitives = {equation.primitive.name for equation in all_equations(traced.jaxpr)}
    return JaxprSurvey("conv_general_dilated" in primitives, _limits(traced.jaxpr, placed))


def _refuse_tensorflow_calls(error: BaseException | None) -> None:
    """Raise CheckError, naming the calling function, if the trace failed inside TensorFlow."""
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        if "tensorflow" in packages[1:]:
            caller = frames[packages.index("tensorflow", 1) - 1].f_code.co_qualname
            cause = f"`{caller}` calls `tf.*`, but Keras is on JAX."
            fix = f"Write it with `keras.ops`. {OR_TENSORFLOW}"
            raise CheckError(Finding("step-needs-tensorflow", "error", cause, fix)) from error
        error = error.__cause__ or error.__context__


def _build_optimizer(model: keras.Model) -> None:
    """Build the optimizer even with nothing to train, as Keras's step for JAX needs it."""
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _require_stateless_step(model: keras.Model, mode: Mode) -> None:
    try:
        inspect.signature(getattr(model, f"{mode}_step")).bind("state", "data")
    except TypeError:
        cause = (
            f"{type(model).__name__}.{mode}_step is written for TensorFlow, but Keras is on JAX."
        )
        fix = (
            f"Write it as `{mode}_step(self, state, data)`, or override compute_loss instead. "
            f"{OR_TENSORFLOW}"
        )
        raise CheckError(Finding("step-needs-tensorflow", "error", cause, fix)) from None


def _refuse_updated_metrics(model: keras.Model, scope: keras.StatelessScope) -> None:
    """Raise CheckError if `call` updates a metric, whose state Keras on JAX does not pass in."""
    for metric in model.metrics:
        if any(scope.get_current_value(variable) is not None for variable in metric.variables):
            cause = f'A layer updates the metric "{metric.name}" in `call`, which fails on JAX.'
            fix = f"Return the value, and update the metric in compute_metrics. {OR_TENSORFLOW}"
            raise CheckError(Finding("step-needs-tensorflow", "error", cause, fix))


def _trace_own_step(model: keras.Model, mode: Mode, batch: Batch, eager: bool) -> Any:
    if mode == "train":
        _build_optimizer(model)

    def step(batch: Batch) -> Any:
        return stateless_step(model, mode, [v.value for v in flat_state(model, mode)], batch)

    return None if eager else jax.make_jaxpr(step)(batch)


def _limits(jaxpr: Any, batch: Batch) -> list[Limit]:
    """Return the valid ranges of the batch's ids and labels. JAX turns others into NaN or 0."""
    names = {id(array): name for name, array in batch.named_arrays()}
    leaves = zip(jaxpr.invars, jax.tree.leaves(batch), strict=True)
    origins = {variable: names[id(array)] for variable, array in leaves}
    limits = []
    for equation in jaxpr.eqns:
        given = [None if isinstance(v, Literal) else origins.get(v) for v in equation.invars]
        if not any(given):
            continue
        function, result = equation.params.get("name"), equation.outvars[0]
        shapes = [variable.aval.shape for variable in equation.invars]
        if equation.primitive.name in CARRIERS and given[0]:
            origins[result] = given[0]
        elif function == "_take" and given[1] and result.aval.shape == shapes[1] + shapes[0][1:]:
            limits.append(Limit(given[1], "ids", shapes[0][0]))
        elif function == "_one_hot" and given[0] and _encodes_labels(equation):
            limits.append(Limit(given[0], "labels", result.aval.shape[-1]))
    return limits


def _encodes_labels(one_hot: Any) -> bool:
    """Return whether a one-hot encodes the labels of a sparse cross-entropy.

    Elsewhere, a number beyond the range is a fair way to get a row of zeros.
    """
    on_last_axis = one_hot.outvars[0].aval.shape[:-1] == one_hot.invars[0].aval.shape
    return on_last_axis and "sparse_categorical_crossentropy" in str(one_hot.source_info.traceback)
