"""What each device really holds, read from the backend's own arrays. The tests use it too."""

from __future__ import annotations

from collections import Counter
from typing import Any

import keras


def state_by_device(model: keras.Model) -> Counter[str]:
    """The bytes of weights and optimizer state. What has no memory on a device is left out."""
    held: Counter[str] = Counter()
    optimizer = getattr(model, "optimizer", None)
    for variable in [*model.weights, *(optimizer.variables if optimizer else ())]:
        # `.value` would give a lazy variable memory. A padded one keeps its array elsewhere.
        array = variable._value
        array = getattr(getattr(variable, "stored", None), "array", array)
        if array is not None:
            held.update(_parts(array))
    return held


def fullest_share(model: keras.Model) -> float:
    """Of one copy of the state."""
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.weights, *(optimizer.variables if optimizer else ())]
    total = sum(variable.numpy().nbytes for variable in variables)
    return max(state_by_device(model).values()) / total


def _parts(array: Any) -> dict[str, int]:
    if hasattr(array, "addressable_shards"):
        shards = array.addressable_shards
        return {f"{s.device.platform.upper()}:{s.device.id}": s.data.nbytes for s in shards}
    return {array.device.rpartition("device:")[2]: array.shape.num_elements() * array.dtype.size}
