"""The plain attributes of a model's layers, losses and optimizers, each under a readable name.

They name what differs between two models, and stand in for traces that cannot be compared.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import keras
import numpy as np

from tfdist.model.internals import all_layers, all_optimizers

# These differ between processes or backends, or belong to the state of a call.
_LEFT_OUT = {"name", "seed", "built", "supports_jit", "compiled", "loss", "steps_per_execution"}
_LEFT_OUT |= {"stop_training", "stop_evaluating", "stop_predicting", "history", "optimizer"}
_LEFT_OUT |= {"train_function", "test_function", "predict_function"}
_PYTHON = "Python {}.{}".format(*sys.version_info)

# Values are scalars, which can be set again, or tuples that only describe something.
Settings = dict[str, Any]


def read_settings(model: keras.Model) -> Settings:
    settings = {}
    for title, owner, name in _attributes(model):
        value = getattr(owner, name)
        value = value.name if name == "dtype_policy" else value
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if _is_scalar(value):
            settings[title] = value
        elif isinstance(value, list | tuple) and all(map(_is_scalar, value)):
            settings[title] = tuple(value)
        else:
            settings |= _code(value, title)
    for index, loss in enumerate(_losses(model)):
        settings |= _code(loss, f"loss {index}")
    return settings


def write_settings(model: keras.Model, settings: Mapping[str, Any]) -> None:
    if not settings:
        return
    # Setting a layer's `trainable` also sets its sublayers' and weights', so they are set after it.
    wanted = read_settings(model) | dict(settings)
    for title, owner, name in _attributes(model):
        value, current = wanted.get(title, ()), getattr(owner, name)
        current = current.name if name == "dtype_policy" else current
        if _is_scalar(value) and _is_scalar(current) and value != current:
            setattr(owner, name, value)


def _attributes(model: keras.Model) -> Iterator[tuple[str, Any, str]]:
    owners: dict[str, Any] = {}
    for index, layer in enumerate(all_layers(model)):
        owners[f"{type(layer).__name__} layer {index}" if index else "the model"] = layer
    owners |= {f"loss {index}": loss for index, loss in enumerate(_losses(model))}
    for index, optimizer in enumerate(all_optimizers(model)):
        owners[f"optimizer {index}"] = optimizer
        for value in vars(optimizer).values():
            if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
                owners[f"the schedule of optimizer {index}"] = value
    for title, owner in owners.items():
        names = [name for name in getattr(owner, "__dict__", ()) if not name.startswith("_")]
        names += ["trainable", "dtype_policy"] if isinstance(owner, keras.Layer) else []
        yield from (
            (f"`{name}` of {title}", owner, name) for name in names if name not in _LEFT_OUT
        )
    for index, weight in enumerate(model.weights):
        yield f"`trainable` of weight {index}", weight, "trainable"


def _losses(model: keras.Model) -> list[Any]:
    return list(keras.tree.flatten(getattr(model, "loss", None)))


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _code(function: Any, title: str) -> Settings:
    """Describe a function: Keras's own by name, and any other by its code and the scalars in it."""
    bound = []
    if isinstance(function, partial):
        function, bound = function.func, [*function.args, *function.keywords.values()]
    if not isinstance(function, FunctionType):
        return {}
    if (function.__module__ or "").startswith("keras"):
        return {title: (function.__name__, *filter(_is_scalar, bound))}
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            bound.append(cell.cell_contents)
    scalars = list(filter(_is_scalar, [*bound, *(function.__defaults__ or ())]))
    checksum = zlib.crc32(repr([_instructions(function.__code__), scalars]).encode())
    return {f"the checksum of the code of {title} on {_PYTHON}": (checksum,)}


def _instructions(code: CodeType) -> list[Any]:
    inner = [_instructions(each) for each in code.co_consts if isinstance(each, CodeType)]
    return [code.co_code, code.co_names, list(filter(_is_scalar, code.co_consts)), inner]
