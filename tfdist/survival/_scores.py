"""Every score of a set of curves, as the estimator and the command line report them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdist.errors import InputError
from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._brier import integrated_brier_score, integration_times
from tfdist.survival._calibration import Calibration, calibration, calibration_interval
from tfdist.survival._concordance import concordance_td, harrell_concordance, uno_concordance
from tfdist.survival._curves import Curves, as_time
from tfdist.survival._outcomes import scorable_outcomes

# Later than this share of the rows, so few are followed that Uno's weights swamp the score.
_UNO_QUANTILE = 0.95

# A score's name, and its cause; None stands for any cause.
Key = tuple[str, int | None]


def concordance_of(
    durations: np.ndarray,
    events: np.ndarray,
    curves: Curves,
    cause: int,
    most_times: int | None = None,
) -> float:
    """Antolini's, with the curves read at each event's own time.

    That costs rows x distinct times. Beyond `most_times`, neighbouring events share a time.
    """
    times = np.unique(durations)
    if most_times is not None and len(times) > most_times:
        times = times[:: math.ceil(len(times) / most_times)]
    return concordance_td(durations, events == cause, curves.of_cause(cause).survival, times)


def mean_concordance(
    durations: np.ndarray, events: np.ndarray, curves: Curves, most_times: int | None = None
) -> float:
    """Over the causes that these rows have."""
    causes = np.setdiff1d(scorable_outcomes(durations, events)[1], [0])
    scores = [concordance_of(durations, events, curves, cause, most_times) for cause in causes]
    return float(np.mean(scores))


def calibration_of(
    durations: np.ndarray, events: np.ndarray, curves: Curves, cause: int, time: float | None = None
) -> Calibration:
    incidence_and_time = _incidence_at(durations, curves, cause, time)
    return calibration(durations, events, *incidence_and_time, cause=cause)


def _incidence_at(
    durations: np.ndarray, curves: Curves, cause: int, time: float | None
) -> tuple[np.ndarray, float]:
    """Each row's incidence, and its time: by default the median duration."""
    at = as_time(np.median(durations) if time is None else time)
    return curves.incidence(at)[:, cause - 1, 0], at


def _harrell(durations: np.ndarray, events: np.ndarray, curves: Curves, cause: int) -> float:
    return harrell_concordance(durations, events, curves.of_cause(cause).risk(), cause=cause)


def uno_of(durations: np.ndarray, events: np.ndarray, curves: Curves, cause: int) -> float:
    tau = float(np.quantile(durations, _UNO_QUANTILE))
    return uno_concordance(durations, events, curves.of_cause(cause).risk(), tau=tau, cause=cause)


def brier_of(durations: np.ndarray, events: np.ndarray, curves: Curves) -> float:
    any_cause, times = curves.of_cause(None).survival, integration_times(durations)
    return integrated_brier_score(durations, events, any_cause, times)


def or_nan(score: Callable[..., float], *arguments: Any) -> float:
    try:
        return score(*arguments)
    except InputError:
        return math.nan


_CONCORDANCES: dict[str, Callable[..., float]] = {
    "c_td": concordance_of,
    "harrell": _harrell,
    "uno": uno_of,
}


def _brier_and_concordances(
    durations: np.ndarray, events: np.ndarray, curves: Curves
) -> dict[Key, float]:
    scores: dict[Key, float] = {("integrated_brier", None): brier_of(durations, events, curves)}
    for name, score in _CONCORDANCES.items():
        for cause in range(1, curves.num_causes + 1):
            scores[name, cause] = or_nan(score, durations, events, curves, cause)
    return scores


def all_scores(durations: np.ndarray, events: np.ndarray, curves: Curves) -> dict[Key, float]:
    """A score is NaN for a cause that these rows cannot judge."""
    scores = _brier_and_concordances(durations, events, curves)
    for cause in range(1, curves.num_causes + 1):
        scores["calibration_error", cause] = calibration_of(durations, events, curves, cause).error
    return scores


def all_intervals(
    durations: np.ndarray,
    events: np.ndarray,
    curves: Curves,
    subjects: np.ndarray,
    resamples: int,
    seed: int,
) -> np.ndarray:
    """(scores, 2), in the order of `all_scores`. A subject's rows are drawn together."""

    def values(*drawn: Any) -> list[float]:
        return list(_brier_and_concordances(*drawn).values())

    draws: dict[str, Any] = {"resamples": resamples, "seed": seed}
    intervals = [*bootstrap_interval(values, durations, events, curves, groups=subjects, **draws).T]
    for cause in range(1, curves.num_causes + 1):
        predicted = _incidence_at(durations, curves, cause, None)
        intervals.append(
            calibration_interval(
                durations, events, *predicted, cause=cause, subjects=subjects, **draws
            )
        )
    return np.array(intervals)
