"""A score that the loss does not show, for callbacks to monitor."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._grid import TimeGrid
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._scores import mean_concordance

# Bounds the cost of an epoch's score on a large table.
_MOST_TIMES = 1000


class ValidationConcordance(keras.callbacks.Callback):
    """Logs `val_concordance` each epoch: Antolini's, averaged over the causes.

    It is exact for up to 1,000 distinct durations; beyond that, neighbouring events share a time.
    List it before the callback that reads it: `EarlyStopping("val_concordance", mode="max")`.
    """

    def __init__(
        self,
        x: Any,
        durations: ArrayLike,
        events: ArrayLike,
        grid: TimeGrid,
        batch_size: int = 1024,
        *,
        entry: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        super().__init__()
        self._outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
        self._grid, rows = grid, len(self._outcomes)
        x = keras.tree.map_structure(np.asarray, x)
        if any(part.shape[:1] != (rows,) for part in keras.tree.flatten(x)):
            raise InputError(f"There are {rows} durations. Pass as x arrays with as many rows.")
        self._batches = [
            keras.tree.map_structure(lambda part, start=start: part[start : start + batch_size], x)
            for start in range(0, rows, batch_size)
        ]

    def outputs(self) -> np.ndarray:
        # A plain call: it runs on each rank alone, and leaves the state of the run in peace.
        batches = (self.model(batch, training=False) for batch in self._batches)
        return np.concatenate([np.asarray(batch) for batch in batches])

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        outputs = self.outputs()
        logs["val_concordance"] = (
            mean_concordance(self._outcomes, self._grid.curves(outputs), _MOST_TIMES)
            if np.isfinite(outputs).all()
            else np.nan
        )
