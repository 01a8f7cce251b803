"""The checks that every function of durations and events shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError, TfdistError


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


def scorable_outcomes(durations: ArrayLike, events: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    times, causes = as_outcomes(durations, events)
    if not causes.any():
        raise InputError("Every row is censored. A score needs at least one event.")
    return times, causes


def one_number_a_row(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    numbers = np.asarray(values, np.float64)
    if numbers.shape != (rows,):
        raise InputError(
            f"{name} has shape {numbers.shape}. Pass one number for each of {rows} rows."
        )
    _require(name, numbers, np.isfinite(numbers), "a finite number")
    return numbers


def probabilities(name: str, values: ArrayLike, rows: int) -> np.ndarray:
    numbers = one_number_a_row(name, values, rows)
    if not (np.abs(numbers - 0.5) <= 0.5 + 1e-6).all():
        raise InputError(f"{name} must hold probabilities, from 0 to 1.")
    return numbers


def require_choice(name: str, value: object, literal: Any) -> None:
    if value not in get_args(literal):
        choices = " or ".join(f'"{choice}"' for choice in get_args(literal))
        raise InputError(f"{name} is {value!r}. Pass {choices}.")


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    """Around imports that the models and the loss can do without."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TfdistError(
            f'This needs {error.name}. In the tfdist folder, run: pip install ".[survival]"'
        ) from error


def _require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> None:
    wrong = np.flatnonzero(~(valid & np.isfinite(values)))
    if wrong.size:
        raise InputError(f"{name}[{wrong[0]}] is {values[wrong[0]]:g}. It must be {expected}.")
