"""Everything in a model that training changes, and the facts that tell one model from another."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.model.calls import Mode, build_optimizer, call_model, compute_loss
from tfdist.model.forward import is_seed
from tfdist.model.internals import all_optimizers, loss_arguments, loss_weights
from tfdist.model.refusal import model_errors

# What changes a layer's arithmetic without showing in the shapes of its weights.
_SETTINGS = ("activation", "axis", "epsilon", "mask_zero", "momentum", "padding", "rate", "strides")
_REGULARIZERS = [f"{part}_regularizer" for part in ("kernel", "bias", "activity", "embeddings")]


def state_of(model: keras.Model, mode: Mode) -> dict[str, keras.Variable]:
    """Return the variables that a step uses, under names such as "weight 0".

    They are named by position, since Keras's own names depend on what else the process has built.
    """
    groups = {"weight": model.weights, "seed": [v for v in model.variables if is_seed(v)]}
    if mode == "train":
        groups["optimizer variable"] = [v for each in all_optimizers(model) for v in each.variables]
        groups |= {"metric variable": model.metrics_variables, "variable": model.variables}
    state: dict[int, tuple[str, keras.Variable]] = {}
    for group, variables in groups.items():
        new = {id(variable): variable for variable in variables if id(variable) not in state}
        state |= {key: (f"{group} {index}", v) for index, (key, v) in enumerate(new.items())}
    return dict(state.values())


def describe_model(model: keras.Model, mode: Mode) -> dict[str, Any]:
    """Return the facts that identify a model, which are the same on every backend.

    The learning rate is left out, because it is part of the state.
    """
    layers, state = list(_layers(model)), state_of(model, mode)
    facts: dict[str, Any] = {"the number of layers": len(layers)}
    for index, layer in enumerate(layers):
        facts[f"layer {index}"] = type(layer).__name__
        for name in _SETTINGS if type(layer).__module__.startswith("keras.") else ():
            if (value := getattr(layer, name, None)) is not None:
                facts[f"the {name} of layer {index}"] = _text(value)
        for name in _REGULARIZERS:
            facts |= _configured(getattr(layer, name, None), f"the {name} of layer {index}")
        facts |= _adapted(layer, f"layer {index}")
    if mode != "predict":
        losses = keras.tree.flatten(model.loss)
        facts["the loss"] = ", ".join(map(_loss_name, losses))
        for index, loss in enumerate(losses):
            facts |= _configured(loss, f"loss {index}")
            facts |= _scalars(loss_arguments(loss), f"loss {index}")
        facts["loss_weights"] = _text(list(map(_text, keras.tree.flatten(loss_weights(model)))))
    if mode == "train":
        facts["the number of trainable weights"] = len(model.trainable_weights)
        for index, optimizer in enumerate(all_optimizers(model)):
            title = f"optimizer {index}" if index else "the optimizer"
            facts[title] = type(optimizer).__name__
            for name, value in _optimizer_config(optimizer).items():
                if name not in ("name", "learning_rate") and not isinstance(value, dict):
                    facts[f"the {name} of {title}"] = _text(value)
                elif name == "learning_rate" and isinstance(value, dict):
                    facts[f"the schedule of {title}"] = value["class_name"]
                    facts |= _scalars(value["config"], f"the schedule of {title}")
    facts["the number of variables"] = len(state)
    return facts | {f"the shape of {name}": str(tuple(v.shape)) for name, v in state.items()}


def build_eagerly(model: keras.Model, mode: Mode, example: Batch) -> None:
    """Create the variables that a first eager step would, and leave errors for it to raise."""
    batch = example.map(keras.ops.convert_to_tensor)
    with suppress(*model_errors()), keras.StatelessScope(collect_losses=True):
        outputs = call_model(model, batch.x, mode == "train")
        if mode != "predict":
            compute_loss(model, batch, outputs, mode == "train")
            model.compute_metrics(batch.x, batch.y, outputs, sample_weight=batch.weights)
    if mode == "train":
        build_optimizer(model)


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        yield layer
        if isinstance(layer, keras.Model):
            yield from _layers(layer)


def _optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    try:
        return dict(optimizer.get_config())
    except (NotImplementedError, TypeError):  # its schedule has no config, which `fit` allows
        return {}


def _adapted(layer: keras.Layer, title: str) -> dict[str, str]:
    """Return a summary of what `adapt` has taught a layer and it does not read from variables."""
    if hasattr(layer, "get_vocabulary"):
        words = "\n".join(map(str, layer.get_vocabulary())).encode(errors="replace")
        return {f"the checksum of the vocabulary of {title}": str(zlib.crc32(words))}
    if not isinstance(layer, keras.layers.Normalization | keras.layers.Discretization):
        return {}
    found = (getattr(layer, name, None) for name in ("mean", "variance", "bin_boundaries"))
    parts = [np.asarray(part) for part in found if part is not None]
    # One rounded number, since backends and processors differ in the last digits.
    size = sum(np.log1p(np.abs(part, dtype=float)).sum() for part in parts)
    return {f"a sum of the adapted statistics of {title}": f"{size:.5g}"}


def _configured(thing: Any, title: str) -> dict[str, str]:
    with suppress(*model_errors()):  # it need not have a config
        return _scalars(thing.get_config(), title)
    return {}


def _scalars(config: Any, title: str) -> dict[str, str]:
    items = config.items() if isinstance(config, dict) else ()
    return {f"the {name} of {title}": _text(v) for name, v in items if name not in ("name", "fn")}


def _loss_name(loss: Any) -> str:
    return _text(keras.losses.get(loss) if isinstance(loss, str) else loss)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return str(tuple(each if isinstance(each, int) else _text(each) for each in value))
    if value is None or isinstance(value, bool | int | float | str):
        return str(value)
    return str(getattr(value, "__name__", type(value).__name__))
