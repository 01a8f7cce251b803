"""Training an ensemble's members apart, each judged on rows that it has not seen."""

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

Tensor = Any

FOLDS = 5


@dataclass(frozen=True)
class Rows:
    """`used[i, m]` says whether row i counts for member m."""

    x: np.ndarray
    durations: np.ndarray
    events: np.ndarray
    used: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Rows:
        return Rows(self.x[rows], self.durations[rows], self.events[rows], self.used[rows])

    def at_most(self, count: int) -> Rows:
        if len(self.x) <= count:
            return self
        return self[np.random.default_rng(0).permutation(len(self.x))[:count]]

    def targets(self, grid: TimeGrid) -> np.ndarray:
        """[bin, event], and a weight for each member that is 1 on average."""
        weights = self.used / self.used.mean()
        return np.hstack([grid.targets(self.durations, self.events), weights], dtype=np.float32)

    def mean(self, outputs: Any) -> np.ndarray:
        """From the members' outputs, each row's mean over those that it counts for."""
        shares = self.used / self.used.sum(axis=1, keepdims=True)
        return np.log(np.einsum("rm,rmcb->rcb", shares, np.exp(np.asarray(outputs))) + 1e-30)


def held_out(outcomes: np.ndarray, members: int, seed: int) -> np.ndarray:
    """(subjects, members): each member leaves out another fifth of each outcome's subjects."""
    shuffled = np.random.default_rng(seed).permutation(len(outcomes))
    fold = np.empty(len(outcomes), int)
    fold[shuffled[np.argsort(outcomes[shuffled], kind="stable")]] = np.arange(len(fold)) % FOLDS
    return fold[:, None] == np.arange(members) % FOLDS


class Members(keras.Model):
    def __init__(self, ensemble: DeepHitEnsemble) -> None:
        super().__init__()
        self.ensemble = ensemble

    def build(self, input_shape: Any) -> None:
        """The ensemble is built already."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return self.ensemble.networks(inputs, training)


class MembersLoss(keras.losses.Loss):
    """The mean of each member's own `DeepHitLoss`, for the targets of `Rows`."""

    def __init__(self, alpha: float, sigma: float) -> None:
        super().__init__(dtype="float32")
        self.alpha, self.sigma = alpha, sigma

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        position, event = (y_true[:, index, None, None, None] for index in range(2))
        weights = y_true[:, 2:]
        losses = row_losses(
            position, event, weights[..., None, None], y_pred, self.alpha, self.sigma
        )
        return ops.mean(weights * losses, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "sigma": self.sigma}


class MembersConcordance(ValidationConcordance):
    def __init__(self, rows: Rows, grid: TimeGrid) -> None:
        super().__init__(rows.x, rows.durations, rows.events, grid)
        self._rows = rows

    def outputs(self) -> np.ndarray:
        return self._rows.mean(super().outputs())
