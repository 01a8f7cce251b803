"""Checking that padding the ranks' sequences to one length cannot change a result."""

from __future__ import annotations

from typing import Any

import keras

from tfdist.errors import InputError
from tfdist.model.calls import single_metrics
from tfdist.model.inputs import symbolic
from tfdist.model.internals import all_layers
from tfdist.model.outputs import reads_own_targets

_BY_SEQUENCE = {"ctc", "dice", "tversky", "circle"}


def require_harmless_padding(model: keras.Model) -> None:
    """Raise InputError if the zeros that pad the ranks' sequences could change a result."""
    cause = "The ranks' sequences differ in length, and"
    if not _masks_zeros(model):
        raise InputError(
            f"{cause} this step runs them as one batch, padded with zeros that the model does not "
            "mask. Use `Embedding(mask_zero=True)` or `Masking()`, or pad to one length yourself."
        )
    if _may_keep_length(model) and not _all_honour_masks(model):
        raise InputError(
            f"{cause} outputs and targets would be padded with zeros, which a loss or metric of "
            "this model may count. Pad to one length yourself, on every rank."
        )


def _losses_honour_masks(model: keras.Model) -> bool:
    """Return whether every loss is a built-in that scores each position and skips masked ones."""
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return not reads_own_targets(model) and all(map(_scores_each_position, losses))


def _all_honour_masks(model: keras.Model) -> bool:
    means = all(isinstance(metric, keras.metrics.Mean) for metric in single_metrics(model))
    last_axes = [
        output.shape[-1]
        for output in keras.tree.flatten(symbolic(model, "output"))
        if output is not None
    ]
    return _losses_honour_masks(model) and means and None not in last_axes


def _scores_each_position(loss: Any) -> bool:
    if loss is None:
        return True
    found = keras.losses.get(loss)
    name = getattr(found, "__name__", type(found).__name__)
    return found.__module__.startswith("keras.") and name.lower() not in _BY_SEQUENCE


def _masks_zeros(model: keras.Model) -> bool:
    return any(
        getattr(layer, "mask_zero", False) or getattr(layer, "mask_value", None) == 0
        for layer in all_layers(model)
    )


def _may_keep_length(model: keras.Model) -> bool:
    outputs = keras.tree.flatten(symbolic(model, "output"))
    return any(output is None or None in output.shape[1:] for output in outputs)
