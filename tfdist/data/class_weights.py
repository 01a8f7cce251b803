"""Converting `class_weight`, for one output or for several, to sample weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.errors import InputError, did_you_mean


def is_per_output(class_weight: Any) -> bool:
    if isinstance(class_weight, Mapping):
        return any(isinstance(value, Mapping) for value in class_weight.values())
    return isinstance(class_weight, tuple | list) and any(
        isinstance(value, Mapping) for value in class_weight
    )


def with_class_weights(batch: Batch, class_weight: Any) -> Batch:
    if batch.weights is not None:
        raise InputError(
            "class_weight and sample_weight cannot be used together. Multiply the sample "
            "weights by the weight of each row's class, and pass only those."
        )
    if batch.y is None:
        raise InputError("class_weight needs targets to find each row's class. Pass y too.")
    return batch._replace(weights=_weights_for(batch.y, class_weight))


def _weights_for(y: Any, class_weight: Any) -> Any:
    if y is None:
        return None
    if not keras.tree.is_nested(y):
        return _row_weights(y, class_weight)
    if isinstance(y, Mapping):
        if isinstance(class_weight, Mapping) and is_per_output(class_weight):
            for name in class_weight.keys() - y.keys():
                raise InputError(
                    f'class_weight has the key "{name}", which matches no target.'
                    f"{did_you_mean(name, y)} Use the keys of y: {', '.join(map(str, y))}."
                )
            return {name: _weights_for(y[name], class_weight.get(name)) for name in y}
    elif isinstance(class_weight, tuple | list) and len(class_weight) == len(y):
        return tuple(map(_weights_for, y, class_weight))
    if class_weight is None or len(y) == 1:
        return keras.tree.map_structure(lambda target: _weights_for(target, class_weight), y)
    raise InputError(
        f"The model has {len(y)} targets, so class_weight must say which each weight is for. "
        'Nest it as y is nested: {"output name": {0: 1.0, 1: 5.0}}, or [None, {0: 1.0, 1: 5.0}].'
    )


def _row_weights(y: np.ndarray, class_weight: Any) -> np.ndarray:
    if class_weight is None:
        return np.ones(y.shape[0], keras.config.floatx())
    try:
        by_class = {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"class_weight must map class numbers to weights, as in {{0: 1.0, 1: 5.0}}, but is "
            f"{class_weight!r}."
        ) from error
    if y.ndim > 1:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    classes = np.round(y.astype("float64"))
    weights = np.ones(classes.shape, keras.config.floatx())
    for label, weight in by_class.items():
        weights[classes == label] = weight
    return weights
