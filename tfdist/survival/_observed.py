"""Nonparametric estimates: Kaplan-Meier, Aalen-Johansen, Breslow and censoring weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._outcomes import Outcomes

StepFunction = Callable[[ArrayLike], np.ndarray]


def aalen_johansen(
    durations: ArrayLike,
    events: ArrayLike,
    times: ArrayLike,
    cause: int | None = None,
    *,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Return the Aalen-Johansen estimate of the cumulative incidence at each of `times`.

    Tied durations are kept as they are, with no jitter.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        times: The times at which to read the estimate.
        cause: The cause, counted from 1. By default any event, which gives 1 minus the Kaplan-Meier
            curve.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    return observed_incidence(Outcomes.checked(durations, events, entry, weights), times, cause)


def observed_incidence(outcomes: Outcomes, times: ArrayLike, cause: int | None) -> np.ndarray:
    counted = outcomes.events > 0 if cause is None else outcomes.events == cause
    moments, hazards = _hazards(outcomes, counted)
    jumps = kaplan_meier(outcomes, outcomes.events > 0)(just_before(moments)) * hazards
    return np.append(0, np.cumsum(jumps))[np.searchsorted(moments, times, side="right")]


def kaplan_meier(outcomes: Outcomes, ended: np.ndarray) -> StepFunction:
    """Return the Kaplan-Meier curve as a function of time, with `ended` marking the events.

    SciPy's takes no weights or entry, and lifelines' is too slow to resample.
    """
    moments, hazards = _hazards(outcomes, ended)
    curve = np.append(1, np.cumprod(np.where(hazards > 1 - 1e-9, 0, 1 - hazards)))
    return lambda times: curve[np.searchsorted(moments, times, side="right")]


def breslow(
    outcomes: Outcomes, ended: np.ndarray, risk: np.ndarray, times: ArrayLike
) -> np.ndarray:
    """Return the cumulative hazard of a row whose relative risk is 1, linear between durations."""
    moments, moment = np.unique(outcomes.durations, return_inverse=True)
    at_risk = _at_risk(replace(outcomes, weights=outcomes.weights * risk), moments, "left")
    total = np.cumsum(np.bincount(moment, outcomes.weights * ended) * _inverse(at_risk))
    return np.interp(np.asarray(times), moments, total)


def censoring_survival(outcomes: Outcomes, events_leave_first: bool) -> StepFunction:
    """Return a function of time: the chance of being observed just after it, were there no events.

    `events_leave_first` orders an event and a censoring at the same time, on which libraries
    differ. With delayed entry the chance is the share of rows at risk over the Kaplan-Meier curve
    (Geskus, 2011), up to a constant.
    """
    durations, had_event = outcomes.durations, outcomes.events > 0
    if not outcomes.entry.any():
        shifted = np.where(had_event & events_leave_first, just_before(durations), durations)
        return kaplan_meier(replace(outcomes, durations=shifted), ~had_event)
    survival, total = kaplan_meier(outcomes, had_event), outcomes.weights.sum()
    if survival(outcomes.entry.max()) == 0:
        raise InputError(
            "At one time every row at risk has an event, and others enter only later, so survival "
            "cannot be estimated across it. Use more rows, or leave out the earliest entries."
        )

    def followed(times: ArrayLike) -> np.ndarray:
        return _at_risk(outcomes, times, "right") / total * _inverse(survival(times))

    return followed


def ipcw_weights(outcomes: Outcomes, followed: StepFunction, before: bool) -> StepFunction:
    """Return a function from a time to each row's inverse probability of censoring weight.

    A row whose state is unknown at that time gets 0. An event is weighted by the chance of being
    followed just `before` it, or else just after.
    """
    durations, had_event = outcomes.durations, outcomes.events > 0
    of_event = had_event * _inverse(followed(just_before(durations) if before else durations))

    def weights(time: ArrayLike) -> np.ndarray:
        at_risk = (outcomes.entry <= time) * _inverse(followed(time))
        return outcomes.weights * np.where(durations > time, at_risk, of_event)

    return weights


def _inverse(chance: np.ndarray) -> np.ndarray:
    """Return 1 / chance, or 0 where the chance is 0."""
    return 1 / np.where(chance > 0, chance, np.inf)


def just_before(times: np.ndarray) -> np.ndarray:
    # Not the float next to 0: TensorFlow can set a thread to read subnormal numbers as 0.
    return np.where(times > 0, np.nextafter(times, -np.inf), -1.0)


def _hazards(outcomes: Outcomes, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    moments, moment = np.unique(outcomes.durations[ended], return_inverse=True)
    counts = np.bincount(moment, outcomes.weights[ended], len(moments))
    return moments, counts / _at_risk(outcomes, moments, "left")


def _at_risk(outcomes: Outcomes, times: ArrayLike, side: str) -> np.ndarray:
    """Return the weight of the rows at risk at these times ("left"), or just after ("right")."""

    def later(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        order = np.argsort(values)
        from_here = np.append(np.cumsum(weights[order][::-1])[::-1], 0)
        return from_here[np.searchsorted(values[order], times, side)]  # type: ignore[call-overload]

    delayed = outcomes.entry > 0
    not_entered = later(outcomes.entry[delayed], outcomes.weights[delayed])
    at_risk = later(outcomes.durations, outcomes.weights) - not_entered
    return np.where(at_risk > 1e-12 * not_entered, at_risk, 0)
