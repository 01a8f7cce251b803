"""The Brier score of survival curves, weighted for censoring."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import known_by, still_followed
from tfdist.survival._outcomes import Outcomes, needing_extra, require_choice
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
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """The weighted squared error `at` each of these times, by default `times`.

    The weights come from a Kaplan-Meier curve of the censoring in these same rows. To score one
    `cause`, pass 1 minus its cumulative incidence as `survival`.
    """
    require_choice("convention", convention, Convention)
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    curves, as_pycox = Steps(survival, times, len(outcomes)), convention == "pycox"
    points = curves.times if at is None else increasing(at, "at")
    followed = still_followed(outcomes, events_leave_first=not as_pycox)
    weigh = known_by(outcomes, followed, before=as_pycox or bool(outcomes.entry.any()))
    other_cause = (outcomes.events > 0) & (outcomes.events != cause) & (cause is not None)
    scores = []
    for point, column in zip(points, curves.column_at(points), strict=True):
        weight = weigh(point)
        error = (((outcomes.durations > point) | other_cause) - curves[column]) ** 2
        scores.append(weight @ error / (weight if as_pycox else outcomes.weights).sum())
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
    """`brier_score` averaged over time: by Simpson's rule for pycox, else by the trapezoid's.

    It is taken `at` these times: by default 100, evenly from the least to the greatest duration.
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
    rule = integrate.simpson if convention == "pycox" else integrate.trapezoid
    return float(rule(scores, x=points) / (points[-1] - points[0]))


def integration_times(duration: np.ndarray) -> np.ndarray:
    if duration.min() == duration.max():
        raise InputError("Every duration is the same, so there is no span to integrate over.")
    return np.linspace(duration.min(), duration.max(), 100)
