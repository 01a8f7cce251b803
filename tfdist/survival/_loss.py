"""DeepHit's loss: the likelihood of each row, plus a penalty for pairs in the wrong order."""

from __future__ import annotations

import math
from typing import Any

import keras
from keras import ops

from tfdist.errors import InputError

Tensor = Any

# The axes of cause and time.
_OUTCOMES = (-2, -1)


@keras.saving.register_keras_serializable(package="tfdist")
class DeepHitLoss(keras.losses.Loss):
    """DeepHit's loss: `alpha * negative log-likelihood + (1 - alpha) * ranking loss`.

    `y_pred` is (rows, causes, bins + 1): logits or log-probabilities of one joint softmax, whose
    last column is the time beyond the last bin. `y_true` is (rows, 2): [bin, event], with event 0
    for censored, as `TimeGrid.targets` makes it. A row censored at bin 2 survived all of that bin,
    and one at 1.5 half of it. For delayed entry, a third column has the bin at which the row
    entered; -1 is the very start.

    A sample weight scales the row's likelihood and every pair that the row is in.

    Args:
        alpha: The weight of the likelihood, from 0 to 1.
        sigma: The scale of the ranking loss, above 0. A smaller one favours concordance over
            calibration, and one near 0.01 overflows float32.
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
        dtype: As in `keras.losses.Loss`.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        sigma: float = 0.3,
        reduction: str | None = "sum_over_batch_size",
        name: str = "deephit_loss",
        dtype: str | None = None,
    ) -> None:
        if not 0 <= alpha <= 1:
            raise InputError(f"alpha is {alpha}. It weighs the likelihood, from 0 to 1.")
        if not sigma > 0:
            raise InputError(f"sigma is {sigma}. It scales the ranking loss, and must be above 0.")
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.alpha, self.sigma = alpha, sigma

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        targets = ops.cast(y_true, self.dtype)
        outputs = ops.cast(y_pred, self.dtype)
        _check_shapes(tuple(targets.shape), tuple(outputs.shape))
        # Keras weighs a row's own loss only. A pair needs its other row's weight too, so the
        # weights travel to `call` as the last column.
        weights = ops.ones_like(targets[:, :1])
        if sample_weight is not None:
            weights *= ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1))
        return super().__call__(ops.concatenate([targets, weights], axis=1), outputs, sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Return each row's loss. Call the loss object instead: it appends weights to `y_true`."""
        log_mass = y_pred - ops.logsumexp(y_pred, axis=_OUTCOMES, keepdims=True)
        position, event, weight = (y_true[:, index, None, None] for index in (0, 1, -1))
        entry = y_true[:, 2, None, None] if y_true.shape[1] == 4 else None
        return row_losses(position, event, entry, weight, log_mass, self.alpha, self.sigma)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, for Keras to save."""
        own = {"alpha": self.alpha, "sigma": self.sigma, "dtype": self.dtype}
        return {**super().get_config(), **own}


def row_losses(
    position: Tensor,
    event: Tensor,
    entry: Tensor,
    weight: Tensor,
    log_mass: Tensor,
    alpha: float,
    sigma: float,
) -> Tensor:
    """Return each row's DeepHit loss.

    `log_mass` is (rows, ..., causes, columns), and the other tensors broadcast against it.
    """
    (num_causes, num_columns), dtype = log_mass.shape[-2:], log_mass.dtype
    column = ops.arange(num_columns, dtype=dtype)
    cause = ops.arange(1, num_causes + 1, dtype=dtype)[:, None]

    last_bin = num_columns - 2
    censored = ops.logical_or(ops.equal(event, 0), position > last_bin)
    position = ops.minimum(position, last_bin)
    own_bin = ops.maximum(ops.ceil(position), 0)
    hit = ops.logical_and(ops.equal(cause, event), ops.equal(column, own_bin))
    hit = ops.cast(ops.logical_and(hit, ops.logical_not(censored)), dtype)

    still_to_come = ops.clip(column - position, 0, 1)
    loss = alpha * -_log_total(log_mass, ops.where(censored, still_to_come, hit))
    if entry is not None:  # condition the likelihood on surviving to the entry
        loss += alpha * _log_total(log_mass, ops.clip(column - entry, 0, 1))
    if alpha == 1:
        return loss
    outlasts = ops.where(censored, own_bin >= column, own_bin > column)
    if entry is not None:
        outlasts = ops.logical_and(outlasts, entry < column)
    risk = ops.cumsum(ops.exp(log_mass), axis=-1) / sigma
    return loss + (1 - alpha) * _ranking(risk, hit, weight * ops.cast(outlasts, dtype))


def _log_total(log_mass: Tensor, share: Tensor) -> Tensor:
    """Return log(sum(share * mass)) for each row, without leaving log space."""
    counted = share > 0
    terms = log_mass + ops.log(ops.where(counted, share, ops.ones_like(share)))
    return ops.logsumexp(ops.where(counted, terms, ops.full_like(terms, -math.inf)), axis=_OUTCOMES)


def _ranking(risk: Tensor, hit: Tensor, rival_weight: Tensor) -> Tensor:
    """Return for each event i the mean over rows j of rival_weight[j] * exp(risk[j] - risk[i]).

    Both risks are read at i's cause and bin. The exponential factorises, so the sum over j is
    made once for each cause and bin, not once for each pair.
    """
    # Risks are never negative, so zero stands in for rows that form no pair. With no pair at all
    # the total is 0, and there is no log(0) to spoil the gradient.
    rival_risk = risk * ops.cast(rival_weight > 0, risk.dtype)
    shift = ops.stop_gradient(ops.max(rival_risk, axis=0, keepdims=True))
    rivals = ops.mean(rival_weight * ops.exp(rival_risk - shift), axis=0, keepdims=True)
    return ops.sum(hit * rivals, axis=_OUTCOMES) * ops.exp(
        ops.sum(hit * (shift - risk), axis=_OUTCOMES)
    )


def _check_shapes(targets: tuple[int | None, ...], outputs: tuple[int | None, ...]) -> None:
    if len(targets) != 2 or targets[1] not in (2, 3, None):
        raise InputError(
            f"DeepHitLoss got targets of shape {targets}, but needs (rows, 2): [bin, event], "
            "and with delayed entry a third column. TimeGrid.targets(durations, events) makes them."
        )
    if len(outputs) != 3 or None in outputs[1:] or outputs[2] == 1:
        raise InputError(
            f"DeepHitLoss got outputs of shape {outputs}, but needs (rows, causes, bins + 1). "
            "End the model with DeepHit, or reshape its logits."
        )
