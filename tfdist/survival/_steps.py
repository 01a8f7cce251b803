"""Survival curves as scores read them: in steps, and one time at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError

# (rows, times), or a function from a time to each row's value, which needs no such array.
Survival = ArrayLike | Callable[[float], ArrayLike]


class StepCurves:
    """Survival curves as step functions, read one column of times at a time.

    A value holds until the next time, and the first value also stands for any earlier time.
    """

    def __init__(self, survival: Survival, times: ArrayLike, rows: int) -> None:
        self.times, self._rows = increasing(times, "times"), rows
        if callable(survival):
            self._read = lambda column: np.ravel(survival(self.times[column]))
            return
        curves = np.asarray(survival)
        if curves.shape != (rows, len(self.times)):
            raise InputError(
                f"survival has shape {curves.shape}, but there are {rows} durations and "
                f"{len(self.times)} times. Pass one row a subject and one column a time."
            )
        _require_finite(np.isfinite(curves).all(axis=1))
        self._read = lambda column: curves[:, column]

    def column_at(self, times: np.ndarray) -> np.ndarray:
        return np.maximum(np.searchsorted(self.times, times, side="right") - 1, 0)

    def __getitem__(self, column: int) -> np.ndarray:
        values = self._read(column)
        if len(values) != self._rows:
            raise InputError(f"survival gave {len(values)} values for {self._rows} durations.")
        _require_finite(np.isfinite(values))
        return values


def increasing(values: ArrayLike, name: str) -> np.ndarray:
    times = np.asarray(values, np.float64)
    if times.ndim != 1 or not times.size or np.isnan(times).any() or (np.diff(times) <= 0).any():
        raise InputError(f"{name} must be a flat list of increasing times; got {times}.")
    return times


def _require_finite(is_finite: np.ndarray) -> None:
    if not is_finite.all():
        row = np.argmin(is_finite)
        raise InputError(f"survival[{row}] holds NaN or infinity. Did training diverge?")
