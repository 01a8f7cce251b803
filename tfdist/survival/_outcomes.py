"""How each row's follow-up began and ended, and the checks that every score shares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError, TfdistError


@dataclass(frozen=True)
class Outcomes:
    """Each row's duration, event, entry time and weight.

    A row is at risk after its `entry`, up to and at its duration. An entry of 0 includes time 0.
    """

    durations: np.ndarray
    events: np.ndarray
    entry: np.ndarray
    weights: np.ndarray

    @classmethod
    def checked(
        cls,
        durations: ArrayLike,
        events: ArrayLike,
        entry: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> Outcomes:
        times, causes = as_outcomes(durations, events)
        rows = len(times)
        begun = np.zeros(rows) if entry is None else one_number_a_row("entry", entry, rows)
        shares = np.ones(rows) if weights is None else one_number_a_row("weights", weights, rows)
        in_time = (begun == 0) | ((begun > 0) & (begun < times))
        _require("entry", begun, in_time, "0 or more, and below its row's duration")
        _require("weights", shares, shares > 0, "above 0")
        return cls(times, causes, begun, shares)

    @classmethod
    def of(cls, cohort: Any) -> Outcomes:
        return cls.checked(cohort.durations, cohort.events, cohort.entry, cohort.weights)

    @property
    def arguments(self) -> dict[str, Any]:
        """The fields, as keyword arguments for the public scores."""
        return dict(vars(self))

    def scorable(self) -> Outcomes:
        """Return these outcomes, or raise InputError if every row is censored."""
        if not self.events.any():
            raise InputError("Every row is censored. A score needs at least one event.")
        return self

    def __getitem__(self, rows: Any) -> Outcomes:
        return Outcomes(*(column[rows] for column in vars(self).values()))

    def __len__(self) -> int:
        return len(self.events)


def as_outcomes(durations: ArrayLike, events: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Check and return float durations and integer events (0 for censored, else the cause)."""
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
    """Turn a failed import into an error that says to install the `survival` extra."""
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
