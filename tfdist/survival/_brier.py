"""The Brier score of survival curves, weighted for censoring."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import censoring_survival, ipcw_weights
from tfdist.survival._outcomes import Outcomes, needing_extra, require_choice
from tfdist.survival._steps import StepCurves, Survival, increasing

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
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Return the Brier score at each time: the squared error, weighted for censoring.

    The censoring weights come from a Kaplan-Meier curve of these same rows. Lower is better.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        survival: The predicted probabilities of no event, as (rows, times); or a function from a
            time to each row's probability. A value holds until the next time.
        times: The increasing times at which `survival` is given.
        at: The increasing times at which to score. By default, `times`.
        cause: One cause to score. `survival` must then be 1 minus its cumulative incidence.
        convention: The library to match. With "scikit-survival", an event comes before a censoring
            at the same time, and the sum is divided by the rows and not by the censoring weights.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    require_choice("convention", convention, Convention)
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    curves, as_pycox = StepCurves(survival, times, len(outcomes)), convention == "pycox"
    points = curves.times if at is None else increasing(at, "at")
    followed = censoring_survival(outcomes, events_leave_first=not as_pycox)
    weigh = ipcw_weights(outcomes, followed, before=as_pycox or bool(outcomes.entry.any()))
    other_cause = (outcomes.events > 0) & (outcomes.events != cause) & (cause is not None)
    scores = []
    for point, column in zip(points, curves.column_at(points), strict=True):
        weight = weigh(point)
        error = (((outcomes.durations > point) | other_cause) - curves[column]) ** 2
        total = (weight if as_pycox else outcomes.weights).sum()
        # Nobody is known of before the first entry, or between an early censoring and the next.
        scores.append(weight @ error / total if weight.any() else np.nan)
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
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """Return `brier_score` averaged over time. Lower is better.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        survival: The predicted probabilities of no event, as (rows, times); or a function from a
            time to each row's probability. A value holds until the next time.
        times: The increasing times at which `survival` is given.
        at: The times to integrate over. By default 100, evenly spaced from the least to the
            greatest duration.
        cause: One cause to score. `survival` must then be 1 minus its cumulative incidence.
        convention: As in `brier_score`. "pycox" integrates by Simpson's rule, and "scikit-survival"
            by the trapezoidal rule.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    with needing_extra():
        from scipy import integrate

    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    points = integration_times(outcomes.durations) if at is None else increasing(at, "at")
    if len(points) < 2:
        raise InputError("at needs two or more times to integrate over.")
    scores = brier_score(
        survival=survival,
        times=times,
        at=points,
        cause=cause,
        convention=convention,
        **outcomes.arguments,
    )
    points, scores = points[~np.isnan(scores)], scores[~np.isnan(scores)]
    if len(points) < 2:
        raise InputError("No row is followed at these times. Pass later ones in at.")
    rule = integrate.simpson if convention == "pycox" else integrate.trapezoid
    return float(rule(scores, x=points) / (points[-1] - points[0]))


def integration_times(duration: np.ndarray) -> np.ndarray:
    if duration.min() == duration.max():
        raise InputError("Every duration is the same, so there is no span to integrate over.")
    return np.linspace(duration.min(), duration.max(), 100)
