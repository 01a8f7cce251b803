"""A built model's memory use, read from its variables' shapes. Nothing is traced or allocated."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.model.calls import Mode
from tfdist.model.internals import all_layers, all_optimizers, slots_of
from tfdist.planning.layouts import Array
from tfdist.planning.memory import Footprint

# Several float32 tensors come and go for each one that the shapes show.
_ROUGH_BYTES_A_VALUE = 48
# Weights may be cast, and gradients summed or gathered, beside the state.
_GENEROUS_COPIES = 3
_GENEROUS_PAIR_BYTES = 64


def footprint_of(model: keras.Model, mode: Mode, example: Batch) -> Footprint:
    trains = mode == "train"
    optimizers = all_optimizers(model) if trains else []
    slots = {id(variable): variable for each in optimizers for variable in each.variables}
    trained = set(map(id, model.trainable_weights if trains else ()))
    position = {id(weight): index for index, weight in enumerate(model.weights)}
    follows = {id(slot): position.get(id(w)) for each in optimizers for w, slot in slots_of(each)}
    return Footprint(
        weights=tuple(_array(weight, id(weight) in trained) for weight in model.weights),
        optimizer=tuple(_array(v)._replace(follows=follows.get(key)) for key, v in slots.items()),
        row_bytes=sum(_values(array.shape[1:]) * _itemsize(array) for array in example.arrays()),
        jit_compile=bool(model.jit_compile),
    )


def main_policy(model: keras.Model) -> keras.DTypePolicy:
    """Return the dtype policy of the layers that hold most of the weights."""
    sizes: Counter[str] = Counter()
    policies = {}
    for layer in all_layers(model):
        if len(all_layers(layer)) == 1:
            policies[layer.dtype_policy.name] = layer.dtype_policy
            sizes[layer.dtype_policy.name] += sum(_values(w.shape) for w in layer.weights)
    return policies[sizes.most_common(1)[0][0]]


def uses_half_precision(layers: Iterable[keras.Layer]) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)


def variable_bytes(variables: Iterable[keras.Variable]) -> int:
    return sum(_array(variable).bytes for variable in variables)


def high_memory_estimate(model: keras.Model, example: Batch, footprint: Footprint) -> float:
    """Return a high estimate of one device's memory for a step on all of the example's rows."""
    weights = sum(weight.bytes for weight in footprint.weights)
    state = _GENEROUS_COPIES * weights + sum(variable.bytes for variable in footprint.optimizer)
    positions, rows = max(map(_positions_of_data, example.arrays()), default=1), example.rows
    activations = _ROUGH_BYTES_A_VALUE * sum(_row_values(model, positions))
    # A loss may compare each row with every other.
    return state + rows * (activations + footprint.row_bytes + _GENEROUS_PAIR_BYTES * rows)


def _row_values(model: keras.Model, positions: int) -> Iterator[int]:
    """Yield rough counts of the activations that one row makes.

    They are each layer's output, and for each weight a vector at each position of a sequence or
    image.
    """
    for layer in model.layers:
        try:
            tensors = keras.tree.flatten((layer.input, layer.output))
        except (AttributeError, ValueError):  # it is in a subclassed model
            tensors = []
        shapes = [
            [size or positions for size in each.shape[1:]] for each in tensors if each is not None
        ]
        own = max((math.prod(shape[:-1]) for shape in shapes), default=positions)
        yield max(map(math.prod, shapes), default=0)
        if isinstance(layer, keras.Model):
            yield from _row_values(layer, max(own, positions))
        else:
            yield from _weights_values(
                layer, own if len(all_layers(layer)) > 1 or not shapes else 0
            )
    if not model.layers:
        yield from _weights_values(model, positions)


def _weights_values(layer: keras.Layer, positions: int) -> Iterator[int]:
    for weight in layer.weights:
        yield positions * max(weight.shape, default=1)
    for part in all_layers(layer):  # attention has a score for each head and pair of positions
        yield positions**2 * (getattr(part, "num_heads", 0) or "Attention" in type(part).__name__)


def _positions_of_data(array: Any) -> int:
    """Return the number of positions in a row. Integers may be ids, which each become a vector."""
    are_ids = "int" in str(array.dtype) and len(array.shape) == 2
    return _values(array.shape[1:] if are_ids else array.shape[1:-1])


def _array(variable: keras.Variable, trains: bool = False) -> Array:
    shape = tuple(variable.shape)
    return Array(shape, _values(shape) * _itemsize(variable), trains)


def _values(shape: Any) -> int:
    return math.prod(1 if size is None else size for size in shape)


def _itemsize(array: Any) -> int:
    name = getattr(array.dtype, "name", array.dtype)
    try:
        return np.dtype(name).itemsize
    except TypeError:  # text
        return 0
