"""A model to try things on: the user's layers, with a loss, metrics and optimizer of its own.

Keras builds these from the first batch that they see, which must not be a made-up one. It has no
public way to copy a model that lacks a config, so this file reads private attributes.
"""

from __future__ import annotations

import keras
from keras.optimizers import LossScaleOptimizer

from tfdist.errors import InputError
from tfdist.model.internals import loss_weights, methods_replaced


def shallow_copy(model: keras.Model) -> keras.Model:
    """Return a shallow copy of the model that shares its variables and any built compile state."""
    twin, attributes = object.__new__(type(model)), dict(vars(model))
    for name, value in attributes.items():
        if isinstance(value, keras.Optimizer) and not value.built:
            attributes[name] = _new_optimizer(value)
    if (loss := model._compile_loss) is not None and not loss.built:
        attributes["_compile_loss"] = type(loss)(
            loss._user_loss, loss_weights(model), output_names=loss.output_names
        )
    if (metrics := model._compile_metrics) is not None and not metrics.built:
        new = attributes["_compile_metrics"] = type(metrics)(
            metrics._user_metrics, metrics._user_weighted_metrics, output_names=metrics.output_names
        )
        attributes["_metrics"] = [new if each is metrics else each for each in model._metrics]
    vars(twin).update(attributes)
    return twin


def _new_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    if isinstance(optimizer, LossScaleOptimizer):
        inner = optimizer.inner_optimizer
        return LossScaleOptimizer(inner if inner.built else _new_optimizer(inner))
    rate = optimizer._learning_rate
    try:
        with methods_replaced(optimizer, _learning_rate=None):  # a schedule need have no config
            config = optimizer.get_config()
        config["learning_rate"] = rate if callable(rate) else float(rate.numpy())
        return type(optimizer).from_config(config)
    except Exception as error:  # the user's own class may raise anything
        raise InputError(
            f"The optimizer, a {type(optimizer).__name__}, cannot be made again from its config "
            f"({type(error).__name__}: {error}). Have get_config return its arguments, or call "
            "`model.optimizer.build(model.trainable_weights)` before `tfdist.plan`."
        ) from error
