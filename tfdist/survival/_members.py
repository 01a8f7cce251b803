"""Training each member of an ensemble on its own loss, and validating it on its held-out rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tfdist.survival._callbacks import ValidationConcordance
from tfdist.survival._ensemble import DeepHitEnsemble
from tfdist.survival._grid import TimeGrid
from tfdist.survival._loss import row_losses
from tfdist.survival._outcomes import Outcomes

Tensor = Any

FOLDS = 5


@dataclass(frozen=True)
class MemberRows:
    """Inputs and outcomes for an ensemble. `used[i, m]` says whether member m uses row i."""

    x: np.ndarray
    outcomes: Outcomes
    used: np.ndarray
    # Whether the table has a column of entries.
    delayed: bool = False

    def __getitem__(self, rows: np.ndarray) -> MemberRows:
        return MemberRows(self.x[rows], self.outcomes[rows], self.used[rows], self.delayed)

    def at_most(self, count: int) -> MemberRows:
        if len(self.x) <= count:
            return self
        return self[np.random.default_rng(0).permutation(len(self.x))[:count]]

    @property
    def weights(self) -> np.ndarray:
        return self.outcomes.weights / self.outcomes.weights.mean()

    def bins(self, grid: TimeGrid) -> np.ndarray:
        own = self.outcomes
        return grid.targets(own.durations, own.events, entry=own.entry if self.delayed else None)

    def targets(self, grid: TimeGrid) -> np.ndarray:
        """Return the `bins`, and a weight for each member that is 1 on average."""
        weights = self.used * self.weights[:, None]
        return np.hstack([self.bins(grid), weights / weights.mean()], dtype=np.float32)

    def mean(self, outputs: Any) -> np.ndarray:
        """Average each row's probabilities over the members that use it, and return their logs."""
        shares = self.used / self.used.sum(axis=1, keepdims=True)
        return np.log(np.einsum("rm,rmcb->rcb", shares, np.exp(np.asarray(outputs))) + 1e-30)


def held_out(outcomes: np.ndarray, members: int, seed: int) -> np.ndarray:
    """Return a (subjects, members) mask in which each member holds out one stratified fifth."""
    return stratified_folds(outcomes, FOLDS, seed)[:, None] == np.arange(members) % FOLDS


def stratified_folds(outcomes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each subject's fold. Every fold gets its share of each outcome."""
    shuffled = np.random.default_rng(seed).permutation(len(outcomes))
    fold = np.empty(len(outcomes), int)
    fold[shuffled[np.argsort(outcomes[shuffled], kind="stable")]] = np.arange(len(fold)) % count
    return fold


class Members(keras.Model):
    def __init__(self, ensemble: DeepHitEnsemble) -> None:
        super().__init__()
        self.ensemble = ensemble

    def build(self, input_shape: Any) -> None:
        """Do nothing, since the ensemble is already built."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.ensemble.networks(inputs, training)


class MembersLoss(keras.losses.Loss):
    """The mean of each member's own `DeepHitLoss`, for the targets of `MemberRows`."""

    def __init__(self, alpha: float, sigma: float) -> None:
        super().__init__(dtype="float32")
        self.alpha, self.sigma = alpha, sigma

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        position, event = (y_true[:, index, None, None, None] for index in range(2))
        members = y_pred.shape[1]
        entry = y_true[:, 2, None, None, None] if y_true.shape[1] > 2 + members else None
        weights = y_true[:, -members:]
        losses = row_losses(
            position, event, entry, weights[..., None, None], y_pred, self.alpha, self.sigma
        )
        return ops.mean(weights * losses, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "sigma": self.sigma}


class MembersConcordance(ValidationConcordance):
    def __init__(self, rows: MemberRows, grid: TimeGrid) -> None:
        super().__init__(rows.x, grid=grid, **rows.outcomes.arguments)
        self._rows = rows

    def outputs(self) -> np.ndarray:
        return self._rows.mean(super().outputs())
