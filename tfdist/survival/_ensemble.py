"""An ensemble of DeepHit networks, mixed with linear proportional hazards models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tfdist.survival._deephit import check_sizes, cosines, input_width

Tensor = Any

# Bounds on a bin's log hazard. Beyond them, float32 cannot tell its probability from 0 or 1.
_LOWEST, _HIGHEST = -15.0, 5.0


@keras.saving.register_keras_serializable(package="tfdist")
class DeepHitEnsemble(keras.Model):
    """An ensemble of DeepHit networks mixed with linear models, as `DeepHitEstimator` trains it.

    Its input and output are those of `DeepHit`. Each member's heads give log hazards, so an effect
    that is constant over time is a proportional hazard, as in Cox regression. Members lie along an
    axis of the weights, so a step has no more ops than one network's. Their mean is mixed with the
    mean of linear models, which the estimator fits without gradient descent.

    Args:
        num_causes: The number of competing causes; 1 for a single kind of event.
        num_bins: The number of time bins, as in `TimeGrid.num_bins`.
        members: The number of networks.
        shared_units: The widths of the layers that all causes share.
        head_units: The widths of each cause's own layers.
        dropout: The dropout rate after each hidden layer.
        time_basis: The number of smooth curves over time that a head combines.
        seed: Fixes the initial weights and the dropout masks.
        **kwargs: Passed to `keras.Model`.
    """

    def __init__(
        self,
        num_causes: int,
        num_bins: int,
        *,
        members: int = 5,
        shared_units: Sequence[int] = (64,),
        head_units: Sequence[int] = (32,),
        dropout: float = 0.3,
        time_basis: int = 16,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        counts = {"num_causes": num_causes, "num_bins": num_bins, "members": members}
        widths = {"shared_units": shared_units, "head_units": head_units}
        check_sizes(dropout, **counts, **widths, time_basis=time_basis)
        super().__init__(**kwargs)
        self.num_causes, self.num_bins, self.members = map(int, counts.values())
        self.shared_units, self.head_units = (tuple(map(int, each)) for each in widths.values())
        self.dropout, self.time_basis, self.seed = dropout, int(time_basis), seed
        self.seeds = keras.random.SeedGenerator(seed)

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Create the weights, for inputs of shape (rows, features)."""
        features = input_width(input_shape)
        self.input_spec = keras.InputSpec(shape=(None, features))
        by_cause, rng = (self.members, self.num_causes), np.random.default_rng(self.seed)

        def weight(name: str, *shape: int, **options: Any) -> keras.Variable:
            options = {"initializer": "zeros", "autocast": False, **options}
            return self.add_weight(shape=shape, name=name, **options)

        self.kernels, self.biases, width = [], [], features
        for index, units in enumerate([*self.shared_units, *self.head_units]):
            copies = by_cause if index >= len(self.shared_units) else (self.members, 1)
            limit = (6 / (width + units)) ** 0.5  # Glorot uniform, for each copy
            seed = None if self.seed is None else int(rng.integers(2**31))
            start = keras.initializers.RandomUniform(-limit, limit, seed)
            self.kernels.append(weight(f"kernel_{index}", *copies, width, units, initializer=start))
            self.biases.append(weight(f"bias_{index}", *copies, 1, units))
            width = units
        # Zeros, so that training starts from the baseline curve and not from noise around it.
        self.effects = weight("effects", *by_cause, width, self.time_basis)
        self.direct_effects = weight("direct_effects", *by_cause, features, self.time_basis)
        self.baseline = weight("baseline", *by_cause, 1, self.num_bins)
        self.linear_effects = weight("linear_effects", *by_cause, features, 1, trainable=False)
        self.linear_start = weight("linear_start", *by_cause, 1, self.num_bins, trainable=False)
        self.linear_share = weight("linear_share", trainable=False)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Return the mixture's log-probabilities, as (rows, causes, bins + 1)."""
        share = self.linear_share
        networks = self.networks(inputs, training) + ops.log((1 - share) / self.members)
        linear = self.linear_models(inputs) + ops.log(share / self.members)
        return ops.logsumexp(ops.concatenate([networks, linear], axis=1), axis=1)

    def networks(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        """Return each network's log-probabilities, as (rows, members, causes, bins + 1)."""

        def cast(value: Tensor) -> Tensor:
            return ops.cast(value, self.compute_dtype)

        hidden = inputs = cast(inputs)
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            hidden = ops.relu(_times(hidden, cast(kernel)) + cast(bias))
            if training and self.dropout:
                # All members share one mask, since drawing masks is the slowest part of a step.
                hidden *= keras.random.dropout(
                    ops.ones_like(hidden[0, 0]), self.dropout, seed=self.seeds
                )
        effects = _times(hidden, cast(self.effects)) + _times(inputs, cast(self.direct_effects))
        dtype = self.baseline.dtype
        curves = (
            cosines(self.time_basis, self.num_bins) / np.arange(1, self.time_basis + 1)[:, None]
        )
        effects = ops.matmul(ops.cast(effects, dtype), ops.convert_to_tensor(curves, dtype))
        return _log_probabilities(effects + self.baseline)

    def linear_models(self, inputs: Tensor) -> Tensor:
        """Return each linear model's log-probabilities, as (rows, members, causes, bins + 1)."""
        effects = _times(ops.cast(inputs, self.baseline.dtype), self.linear_effects)
        return _log_probabilities(effects + self.linear_start)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, for Keras to save."""
        names = "num_causes", "num_bins", "members", "dropout", "time_basis", "seed"
        widths = {"shared_units": list(self.shared_units), "head_units": list(self.head_units)}
        return {**super().get_config(), **widths, **{name: getattr(self, name) for name in names}}


def _times(rows: Tensor, kernel: Tensor) -> Tensor:
    """Multiply by each member's kernel, giving (members, causes or 1, rows, units).

    `rows` has those same axes, or is the model's input, (rows, features).
    """
    if len(rows.shape) == 2:
        return ops.einsum("rf,mcfu->mcru", rows, kernel)
    if rows.shape[1] < kernel.shape[1]:
        return ops.einsum("mrf,mcfu->mcru", rows[:, 0], kernel)
    return ops.matmul(rows, kernel)


def _log_probabilities(log_hazards: Tensor) -> Tensor:
    """Convert log hazards to log-probabilities of shape (rows, members, causes, bins + 1).

    `log_hazards` is the log of each cause's cumulative hazard within each bin, as (members, causes,
    rows, bins).
    """
    log_hazards = ops.transpose(log_hazards, (2, 0, 1, 3))
    causes = log_hazards.shape[2]
    total = log_hazards if causes == 1 else ops.logsumexp(log_hazards, axis=2, keepdims=True)
    hazard = ops.exp(ops.clip(total, _LOWEST, _HIGHEST))
    ends_here = log_hazards - ops.maximum(total, _LOWEST) + ops.log(-ops.expm1(-hazard))
    spent = ops.cumsum(hazard, axis=3)
    beyond = ops.repeat(-spent[..., -1:] - float(np.log(causes)), causes, axis=2)
    return ops.concatenate([ends_here - (spent - hazard), beyond], axis=3)
