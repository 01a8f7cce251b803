"""The Brier score of survival curves, weighted for censoring."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import just_before, still_followed
from tfdist.survival._outcomes import needing_extra, require_choice, scorable_outcomes
from tfdist.survival._steps import Steps, Survival, increasing

Convention = Literal["pycox", "scikit-survival"]


def brier_score(
    durations: ArrayLike,
    events: ArrayLike,
    survival: Survival,
    times: ArrayLike,
    *,
    at: ArrayLike | None = None,
    cause: int | None = None,
    convention: Convention = "pycox",
) -> np.ndarray:
    """The weighted squared error `at` each of these times, by default `times`.

    The weights come from a Kaplan-Meier curve of the censoring in these same rows. To score one
    `cause`, pass 1 minus its cumulative incidence as `survival`.
    """
    require_choice("convention", convention, Convention)
    duration, event = scorable_outcomes(durations, events)
    curves, had_event, as_pycox = (
        Steps(survival, times, len(event)),
        event > 0,
        convention == "pycox",
    )
    points = curves.times if at is None else increasing(at, "at")
    followed = still_followed(duration, had_event, events_leave_first=not as_pycox)
    event_weight = had_event * _inverse(followed(just_before(duration) if as_pycox else duration))
    other_cause = had_event & (event != cause) & (cause is not None)
    scores = []
    for point, column in zip(points, curves.column_at(points), strict=True):
        alive = duration > point
        weight = np.where(alive, _inverse(followed(point)), event_weight)
        error = ((alive | other_cause) - curves[column]) ** 2
        scores.append(weight @ error / (weight.sum() if as_pycox else len(weight)))
    return np.array(scores)


def integrated_brier_score(
    durations: ArrayLike,
    events: ArrayLike,
    survival: Survival,
    times: ArrayLike,
    *,
    at: ArrayLike | None = None,
    cause: int | None = None,
    convention: Convention = "pycox",
) -> float:
    """`brier_score` averaged over time: by Simpson's rule for pycox, else by the trapezoid's.

    It is taken `at` these times: by default 100, evenly from the least to the greatest duration.
    """
    with needing_extra():
        from scipy import integrate

    duration, _ = scorable_outcomes(durations, events)
    points = integration_times(duration) if at is None else increasing(at, "at")
    if len(points) < 2:
        raise InputError("at needs two or more times to integrate over.")
    scores = brier_score(
        duration, events, survival, times, at=points, cause=cause, convention=convention
    )
    rule = integrate.simpson if convention == "pycox" else integrate.trapezoid
    return float(rule(scores, x=points) / (points[-1] - points[0]))


def integration_times(duration: np.ndarray) -> np.ndarray:
    if duration.min() == duration.max():
        raise InputError("Every duration is the same, so there is no span to integrate over.")
    return np.linspace(duration.min(), duration.max(), 100)


def _inverse(probability: np.ndarray) -> np.ndarray:
    """0 where nobody is followed any more."""
    return 1 / np.where(probability > 0, probability, np.inf)
