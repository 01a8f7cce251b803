"""Calling a model and reading its results the way Keras's own steps do."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Collection
from typing import Any, Literal

import keras

from tfdist.data.batch import Batch
from tfdist.model.internals import all_layers
from tfdist.planning.reasons import Reason, Why

Mode = Literal["train", "test", "predict"]


def overrides(model: keras.Model, *methods: str) -> bool:
    """Return whether the user has overridden any of these methods of `keras.Model`."""
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
        for name in methods
    )


def has_own_step(model: keras.Model, mode: Mode) -> bool:
    return overrides(model, f"{mode}_step")


def jit_obstacle(model: keras.Model, able: Collection[type] = ()) -> Reason | None:
    """Return why a layer rules out XLA, or None. `able` types compile whatever they declare."""
    unable = (each for each in all_layers(model) if not (each.supports_jit or type(each) in able))
    return next((Why.UNSUPPORTED_LAYER(layer.name) for layer in unable), None)


def keras_step(model: keras.Model, mode: Mode, batch: Batch) -> Any:
    """Call the model's `train_step`, `test_step` or `predict_step` on a whole batch."""
    return getattr(model, f"{mode}_step")(keras.utils.pack_x_y_sample_weight(*batch))


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, **_training_argument(model.call, training))


def compute_loss(model: keras.Model, batch: Batch, outputs: Any, training: bool) -> Any:
    keywords = _training_argument(model.compute_loss, training)
    return model.compute_loss(batch.x, batch.y, outputs, batch.weights, **keywords)


def build_optimizer(model: keras.Model) -> None:
    if model.optimizer is not None and not model.optimizer.built and model.trainable_weights:
        model.optimizer.build(model.trainable_weights)


def loss_tracker(model: keras.Model) -> keras.Metric | None:
    """Return the running mean that is logged as "loss". Each `compile` makes a new one."""
    return keras.Model.metrics.fget(model)[0] if model.compiled else None


def retrace_keys(model: keras.Model, mode: Mode) -> list[Any]:
    """Return the objects that are replaced when the user has Keras trace a step again.

    None of them keeps the model alive.
    """
    function = getattr(model, f"{mode}_function", None)
    optimizer = getattr(model, "optimizer", None)
    return [loss_tracker(model), optimizer, function and weakref.ref(function)]


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def resets_as_keras_does(model: keras.Model) -> bool:
    """Return whether resetting the metrics only assigns variables, and runs no user code."""
    resets = [metric.reset_state for metric in single_metrics(model)]
    return all(reset.__module__.startswith("keras.") for reset in [model.reset_metrics, *resets])


def logs_as_list(model: keras.Model, logs: dict[str, Any]) -> Any:
    """Return the logs as `Model.evaluate` does without `return_dict`."""
    names = [metric.name for metric in single_metrics(model)]
    results = [logs[name] for name in [*names, *sorted(logs.keys() - names)] if name in logs]
    return results[0] if len(results) == 1 else results


def single_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return `model.metrics`, with the container of those given to `compile` flattened."""
    return [
        part
        for metric in model.metrics
        for part in (metric.metrics if metric.name == "compile_metrics" else [metric])
    ]


def _training_argument(method: Any, training: bool) -> dict[str, bool]:
    return {"training": training} if "training" in inspect.signature(method).parameters else {}
