"""A Keras callback that logs the validation concordance, for other callbacks to monitor."""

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
    """A callback that logs `val_concordance` each epoch: Antolini's, averaged over the causes.

    It is exact for up to 1,000 distinct durations; beyond that, neighbouring events share a time.
    List it before the callback that reads it: `EarlyStopping("val_concordance", mode="max")`.

    Args:
        x: The model's inputs for the validation rows, as arrays.
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        grid: The time grid that the model is trained with.
        batch_size: How many rows to predict at once.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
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
        """Return the model's outputs for the validation rows."""
        # Call the model directly: that runs on each rank alone, and leaves the run's state
        # untouched.
        batches = (self.model(batch, training=False) for batch in self._batches)
        return np.concatenate([np.asarray(batch) for batch in batches])

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        """Add `val_concordance` to `logs`. It is NaN if any output is not finite."""
        outputs = self.outputs()
        logs["val_concordance"] = (
            mean_concordance(self._outcomes, self._grid.curves(outputs), _MOST_TIMES)
            if np.isfinite(outputs).all()
            else np.nan
        )
