"""Calibration: how well predicted probabilities match observed ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._observed import observed_incidence
from tfdist.survival._outcomes import Outcomes, probabilities

MAX_GROUPS, ROWS_A_GROUP = 10, 30


@dataclass(frozen=True)
class Calibration:
    """Predicted and observed probabilities of an event, for groups of rows with like predictions.

    Attributes:
        time: The time by which the event is counted.
        predicted: Each group's mean predicted probability.
        observed: Each group's Kaplan-Meier or Aalen-Johansen estimate.
        rows: Each group's number of rows, or their total weight.
    """

    time: float
    predicted: np.ndarray
    observed: np.ndarray
    rows: np.ndarray

    @property
    def error(self) -> float:
        """The mean absolute difference of `predicted` and `observed`, weighted by `rows`."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.rows))


def calibration(
    durations: ArrayLike,
    events: ArrayLike,
    incidence: ArrayLike,
    time: float,
    *,
    cause: int | None = None,
    groups: int | None = None,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Calibration:
    """Compare predicted with observed probabilities of an event, in quantiles of the prediction.

    A group's observed probability is estimated by Kaplan-Meier, or for one cause by Aalen-Johansen.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        incidence: Each row's predicted probability of the event by `time`.
        time: The time by which the event is counted, within the rows' follow-up.
        cause: The cause that `incidence` predicts. By default, any event.
        groups: The number of groups. By default ten, or fewer to give each 30 rows.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    predicted, duration = probabilities("incidence", incidence, len(outcomes)), outcomes.durations
    if not 0 <= time <= duration.max():
        raise InputError(
            f"time is {time}, but these rows are followed from 0 to {duration.max():g}."
        )
    return _compare(outcomes, predicted, _group(predicted, groups), time, cause)


def calibration_interval(
    durations: ArrayLike,
    events: ArrayLike,
    incidence: ArrayLike,
    time: float,
    *,
    cause: int | None = None,
    subjects: ArrayLike | None = None,
    resamples: int = 200,
    seed: int = 0,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Return a 95% interval, (low, high), for the `error` of `calibration` with default groups.

    Noise in the observed probabilities inflates a mean absolute difference, and resampling adds
    that noise again, so bootstrapped errors are too high. This bootstraps the noise instead. The
    true error is at least the estimate minus the noise's mean size, and at most the estimate plus
    its signed mean.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        incidence: Each row's predicted probability of the event by `time`.
        time: The time by which the event is counted, within the rows' follow-up.
        cause: The cause that `incidence` predicts. By default, any event.
        subjects: A label for each row. Rows with the same label are resampled together.
        resamples: The number of bootstrap resamples.
        seed: Fixes the resamples.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    outcomes = Outcomes.checked(durations, events, entry, weights)
    whole = calibration(incidence=incidence, time=time, cause=cause, **outcomes.arguments)
    gaps, shares = whole.observed - whole.predicted, whole.rows / whole.rows.sum()

    def noise(outcomes: Outcomes, predicted: Any, group: Any) -> list[float]:
        drawn = _compare(outcomes, predicted, group, time, cause)
        if len(drawn.rows) < len(gaps):
            raise InputError("This draw has no row of some group.")
        change = drawn.observed - drawn.predicted - gaps
        return [shares @ np.abs(change), -shares @ (np.where(gaps < 0, -1, 1) * change)]

    predicted = np.asarray(incidence, np.float64)
    columns = outcomes, predicted, _group(predicted, None)
    _, (size, signed) = bootstrap_interval(
        noise, *columns, resamples=resamples, seed=seed, groups=subjects
    )
    return np.clip([whole.error - size, whole.error + signed], 0, 1)


def _group(predicted: np.ndarray, groups: int | None) -> np.ndarray:
    if groups is None:
        groups = int(np.clip(len(predicted) // ROWS_A_GROUP, 1, MAX_GROUPS))
    if groups < 1:
        raise InputError(f"groups is {groups}. It must be 1 or more.")
    return np.searchsorted(np.quantile(predicted, np.arange(1, groups) / groups), predicted)


def _compare(
    outcomes: Outcomes,
    predicted: np.ndarray,
    group: np.ndarray,
    time: float,
    cause: int | None,
) -> Calibration:
    members = [group == each for each in np.unique(group)]
    weights = outcomes.weights
    return Calibration(
        float(time),
        predicted=np.array([np.average(predicted[r], weights=weights[r]) for r in members]),
        observed=np.array([observed_incidence(outcomes[r], time, cause) for r in members]),
        rows=np.array([r.sum() if (weights == 1).all() else weights[r].sum() for r in members]),
    )
