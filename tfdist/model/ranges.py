"""Token ids and class labels that are out of range.

Keras on a CPU raises on them. XLA and GPUs clamp an id and turn a label into NaN, with no word.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch, named_leaves
from tfdist.errors import InputError
from tfdist.model.inputs import declared_inputs, paired_inputs, symbolic
from tfdist.model.outputs import reads_own_targets

_SPARSE_CROSSENTROPY = ("sparse_categorical_crossentropy", "SparseCategoricalCrossentropy")


class Ranges:
    """The limits that a Sequential or Functional model shows without being run."""

    def __init__(self, model: keras.Model) -> None:
        self._inputs = declared_inputs(model)
        self._embeddings = {
            id(layer.input): layer
            for layer in (model.layers if self._inputs else ())
            if isinstance(layer, keras.layers.Embedding)
        }
        outputs = symbolic(model, "output")
        self._outputs = [] if outputs is None else keras.tree.flatten(outputs)
        scored = model.compiled and not reads_own_targets(model)
        self._losses = _loss_of_each_output(model, outputs) if scored and self._outputs else []

    def check(self, batch: Batch, prefix: str) -> None:
        """The targets must be nested as the outputs are."""
        for name, ids, tensor in paired_inputs(self._inputs, batch.x) if self._embeddings else ():
            layer = self._embeddings.get(id(tensor))
            if layer and (found := _first_outside(ids, -layer.input_dim, layer.input_dim, None)):
                raise InputError(
                    f'{prefix}{name} has {found}, but the Embedding "{layer.name}" has input_dim='
                    f"{layer.input_dim}. Use ids below that, or raise input_dim."
                )
        targets = list(named_leaves("y", batch.y)) if any(self._losses) else []
        if len(targets) == len(self._outputs) == len(self._losses):
            for (name, y), output, loss in zip(targets, self._outputs, self._losses, strict=True):
                if loss is None or (classes := output.shape[-1]) is None:
                    continue
                if found := _first_outside(y, 0, classes, loss.get("ignore_class")):
                    raise InputError(
                        f"{prefix}{name} has {found}, but the model tells {classes} classes apart. "
                        f"Number the classes from 0 to {classes - 1}, or widen the last layer."
                    )


def _loss_of_each_output(model: keras.Model, outputs: Any) -> list[dict[str, Any] | None]:
    """For each output, the config of its loss if that takes class numbers, else None."""
    loss = model.loss
    if isinstance(loss, Mapping):
        names = sorted(outputs) if isinstance(outputs, Mapping) else model.output_names
        loss = [loss.get(name) for name in names]
    losses = loss if isinstance(loss, tuple | list) else [loss] * len(keras.tree.flatten(outputs))
    return [_sparse_config(each) for each in losses]


def _sparse_config(loss: Any) -> dict[str, Any] | None:
    if type(loss) is keras.losses.SparseCategoricalCrossentropy:
        config: dict[str, Any] = loss.get_config()
        return config if config.get("axis", -1) == -1 else None
    by_name = isinstance(loss, str) and loss in _SPARSE_CROSSENTROPY
    is_function = loss is keras.losses.sparse_categorical_crossentropy
    return {"ignore_class": None} if by_name or is_function else None


def _first_outside(values: Any, low: int, high: int, ignored: int | None) -> str | None:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or values.size == 0:
        return None
    if values.min() >= low and values.max() < high:
        return None
    outside = np.argwhere(((values < low) | (values >= high)) & (values != ignored))
    return f"{values[tuple(outside[0])]} in row {outside[0][0]}" if len(outside) else None
