"""The checks that every function of durations and events shares."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError


def as_outcomes(durations: ArrayLike, events: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Float durations and integer events (0 for censored, else the cause), one of each a row."""
    times, causes = np.asarray(durations, np.float64), np.asarray(events, np.float64)
    if times.ndim != 1 or times.shape != causes.shape or not times.size:
        raise InputError(
            f"durations has shape {times.shape} and events has shape {causes.shape}. "
            "Pass two flat arrays with one value a row, and at least one row."
        )
    _require("durations", times, times >= 0, "a finite time of 0 or more")
    is_cause = (causes >= 0) & (causes == np.round(causes))
    _require("events", causes, is_cause, "0 for censored, or a cause counted from 1")
    return times, causes.astype(np.int64)


def _require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    wrong = np.flatnonzero(~(valid & np.isfinite(values)))
    if wrong.size:
        raise InputError(f"{name}[{wrong[0]}] is {values[wrong[0]]:g}. It must be {expected}.")
