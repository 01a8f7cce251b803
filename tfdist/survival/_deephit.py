"""The DeepHit network (Lee, Zame, Yoon and van der Schaar, 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from tfdist.errors import InputError

Tensor = Any


@keras.saving.register_keras_serializable(package="tfdist")
class DeepHit(keras.Model):
    """The DeepHit network: shared layers, a head per cause, and one softmax over cause and bin.

    Takes (rows, features) and returns float32 log-probabilities, (rows, causes, bins + 1). The last
    column, summed over causes, is the probability of no event within the grid.

    A head does not give each bin a free logit. It weighs `time_basis` smooth curves over the bins,
    so that a fine grid needs no more data than a coarse one.

    Args:
        num_causes: The number of competing causes; 1 for a single kind of event.
        num_bins: The number of time bins, as in `TimeGrid.num_bins`.
        shared_units: The widths of the layers that all causes share.
        head_units: The widths of each cause's own layers.
        dropout: The dropout rate after each hidden layer.
        time_basis: The number of smooth curves over time that a head combines.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(
        self,
        num_causes: int,
        num_bins: int,
        *,
        shared_units: Sequence[int] = (64,),
        head_units: Sequence[int] = (32,),
        dropout: float = 0.3,
        time_basis: int = 16,
        **kwargs: Any,
    ) -> None:
        widths = {"shared_units": shared_units, "head_units": head_units}
        check_sizes(
            dropout, num_causes=num_causes, num_bins=num_bins, time_basis=time_basis, **widths
        )
        super().__init__(**kwargs)
        self.num_causes, self.num_bins = int(num_causes), int(num_bins)
        self.shared_units = tuple(map(int, shared_units))
        self.head_units = tuple(map(int, head_units))
        self.dropout, self.time_basis = dropout, int(time_basis)

        self.shared = self._hidden_layers(self.shared_units)
        self.heads = [self._hidden_layers(self.head_units) for _ in range(num_causes)]
        # Zeros, so that training starts from the baseline curve and not from noise around it.
        self.effects = [
            keras.layers.Dense(
                self.time_basis, use_bias=False, kernel_initializer="zeros", dtype=self.dtype_policy
            )
            for _ in range(num_causes)
        ]
        self.baseline = self.add_weight(
            shape=(self.num_causes, self.num_bins + 1),
            initializer="zeros",
            autocast=False,
            name="baseline",
        )

    def _hidden_layers(self, widths: Sequence[int]) -> list[keras.Layer]:
        layers = []
        for width in widths:
            layers.append(keras.layers.Dense(width, activation="relu", dtype=self.dtype_policy))
            if self.dropout:
                layers.append(keras.layers.Dropout(self.dropout, dtype=self.dtype_policy))
        return layers

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Create the weights, for inputs of shape (rows, features)."""
        features = input_width(input_shape)
        self.input_spec = keras.InputSpec(shape=(None, features))
        shared_width = _build_chain(self.shared, features)
        for head, effect in zip(self.heads, self.effects, strict=True):
            effect.build((None, _build_chain(head, shared_width) + features))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Return log-probabilities of shape (rows, causes, bins + 1)."""
        inputs = ops.cast(inputs, self.compute_dtype)
        shared = _call_chain(self.shared, inputs, training)
        # The inputs also skip to the last layer: a small table supports little beyond a linear
        # path.
        effects = [
            effect(ops.concatenate([_call_chain(head, shared, training), inputs], axis=1))
            for head, effect in zip(self.heads, self.effects, strict=True)
        ]
        dtype = self.baseline.dtype
        curves = ops.convert_to_tensor(_smooth_curves(self.time_basis, self.num_bins), dtype)
        logits = ops.matmul(ops.cast(ops.stack(effects, axis=1), dtype), curves) + self.baseline
        return logits - ops.logsumexp(logits, axis=(1, 2), keepdims=True)

    def adapt(self, targets: ArrayLike) -> None:
        """Set the baseline to the Aalen-Johansen curve of `targets`. Call it before training.

        Args:
            targets: The training rows' targets, from `TimeGrid.targets`.
        """
        rows = np.asarray(targets, np.float64)
        if rows.ndim != 2 or rows.shape[1] not in (2, 3) or not np.isfinite(rows).all():
            raise InputError(f"adapt needs finite [bin, event] rows; got shape {rows.shape}.")
        position, event, *entry = rows.T
        if not np.isin(event, np.arange(self.num_causes + 1)).all():
            raise InputError(f"Events must be 0 or a cause from 1 to num_causes={self.num_causes}.")
        counts = np.zeros((self.num_causes + 1, self.num_bins + 1))
        own_bin = np.clip(np.ceil(position), 0, self.num_bins).astype(int)
        np.add.at(counts, (event.astype(int), own_bin), 1)
        at_risk = np.cumsum(counts.sum(axis=0)[::-1])[::-1]
        if entry:  # leave out the part of each bin that lies before a row's entry
            absent = np.clip(entry[0][:, None] + 1 - np.arange(self.num_bins + 1), 0, 1)
            at_risk = np.maximum(at_risk - absent.sum(axis=0), counts.sum(axis=0))
        # A pseudo-count of half an event per bin keeps the logit of an empty bin finite.
        hazard = (counts[1:, :-1] + 0.5 / self.num_causes) / (at_risk[:-1] + 1)
        surviving = np.cumprod(np.append(1, 1 - hazard.sum(axis=0)))
        tail = np.full((self.num_causes, 1), 1 / self.num_causes)
        self.baseline.assign(np.log(np.hstack([hazard, tail]) * surviving))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, for Keras to save."""
        return {
            **super().get_config(),
            "num_causes": self.num_causes,
            "num_bins": self.num_bins,
            "shared_units": list(self.shared_units),
            "head_units": list(self.head_units),
            "dropout": self.dropout,
            "time_basis": self.time_basis,
        }


def check_sizes(dropout: float, **sizes: int | Sequence[int]) -> None:
    for name, given in sizes.items():
        if name.endswith("_units") and not np.iterable(given):
            raise InputError(f"{name} is {given!r}. Pass a list of widths, such as [64, 64].")
        for value in given if name.endswith("_units") else [given]:  # type: ignore[union-attr]
            if not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name} takes whole numbers of 1 or more; got {value!r}.")
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout}. It must be at least 0 and below 1.")


def input_width(shape: Sequence[int | None]) -> int:
    if len(shape) != 2 or not isinstance(shape[1], int):
        raise InputError(
            f"DeepHit takes one array of shape (rows, features); got {shape}. "
            "Flatten or pool the input first."
        )
    return shape[1]


def cosines(count: int, columns: int) -> np.ndarray:
    return np.cos(np.pi * np.arange(count)[:, None] * np.linspace(0, 1, columns))


def _smooth_curves(count: int, num_bins: int) -> np.ndarray:
    """Return (count, bins + 1) cosines. Faster ones are smaller, so they are learnt later."""
    return cosines(count, num_bins + 1) / np.maximum(np.arange(count), 1)[:, None]


def _build_chain(layers: Sequence[keras.Layer], width: int) -> int:
    for layer in layers:
        if not layer.built:
            layer.build((None, width))
        width = layer.compute_output_shape((None, width))[1]
    return width


def _call_chain(layers: Sequence[keras.Layer], inputs: Tensor, training: bool | None) -> Tensor:
    for layer in layers:
        inputs = layer(inputs, training=training)
    return inputs
