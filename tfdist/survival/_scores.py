"""Every score of a set of curves, as the estimator and the command line report them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfdist.errors import InputError, warn
from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._brier import integrated_brier_score, integration_times
from tfdist.survival._calibration import Calibration, calibration, calibration_interval
from tfdist.survival._concordance import concordance_td, harrell_concordance, uno_concordance
from tfdist.survival._curves import Curves, as_time
from tfdist.survival._observed import censoring_survival
from tfdist.survival._outcomes import Outcomes

# Beyond this quantile of the durations, so few rows remain that Uno's weights swamp the score.
_UNO_QUANTILE = 0.95

# A score's name, and its cause; None stands for any cause.
Key = tuple[str, int | None]


def concordance_of(
    outcomes: Outcomes, curves: Curves, cause: int, most_times: int | None = None
) -> float:
    """Return Antolini's concordance for one cause, reading the curves at each event's own time.

    That costs rows x distinct times. Beyond `most_times`, neighbouring events share a time.
    """
    times = np.unique(outcomes.durations)
    if most_times is not None and len(times) > most_times:
        times = times[:: math.ceil(len(times) / most_times)]
    given = outcomes.arguments | {"events": outcomes.events == cause}
    return concordance_td(survival=curves.of_cause(cause).survival, times=times, **given)


def mean_concordance(outcomes: Outcomes, curves: Curves, most_times: int | None = None) -> float:
    """Return Antolini's concordance, averaged over the causes that occur in these rows."""
    causes = np.setdiff1d(outcomes.scorable().events, [0])
    return float(np.mean([concordance_of(outcomes, curves, cause, most_times) for cause in causes]))


def calibration_of(
    outcomes: Outcomes, curves: Curves, cause: int, time: float | None = None
) -> Calibration:
    return calibration(**_at_time(outcomes, curves, cause, time))


def uno_of(outcomes: Outcomes, curves: Curves, cause: int) -> float:
    tau, risk = float(np.quantile(outcomes.durations, _UNO_QUANTILE)), curves.of_cause(cause).risk()
    return uno_concordance(risk=risk, tau=tau, cause=cause, **outcomes.arguments)


def brier_of(outcomes: Outcomes, curves: Curves) -> float:
    any_cause, times = curves.of_cause(None).survival, integration_times(outcomes.durations)
    return integrated_brier_score(survival=any_cause, times=times, **outcomes.arguments)


def or_nan(score: Callable[..., float], *arguments: Any) -> float:
    try:
        return score(*arguments)
    except InputError:
        return math.nan


def score_keys(num_causes: int) -> list[Key]:
    names, causes = [*_CONCORDANCES, "calibration_error"], range(1, num_causes + 1)
    return [("integrated_brier", None), *((name, cause) for name in names for cause in causes)]


def all_scores(
    outcomes: Outcomes, curves: Curves, folds: np.ndarray | None = None
) -> dict[Key, float]:
    """Return every score by (name, cause). It is NaN where these rows cannot give it."""
    try:
        censoring_survival(outcomes, events_leave_first=True)
    except InputError as error:
        warn(f"The scores that weigh for censoring are NaN. {error}")
    errors = [calibration_of(outcomes, curves, n + 1).error for n in range(curves.num_causes)]
    values = [*_brier_and_concordances(outcomes, curves, folds), *errors]
    return dict(zip(score_keys(curves.num_causes), values, strict=True))


def all_intervals(
    outcomes: Outcomes, curves: Curves, subjects: np.ndarray, resamples: int, seed: int
) -> np.ndarray:
    """Return (scores, 2) bootstrap intervals over subjects, in the order of `all_scores`."""
    drawn = bootstrap_interval(
        _brier_and_concordances, outcomes, curves, groups=subjects, resamples=resamples, seed=seed
    )
    return np.vstack([drawn.T, calibration_intervals(outcomes, curves, subjects, resamples, seed)])


def calibration_intervals(
    outcomes: Outcomes, curves: Curves, subjects: np.ndarray, resamples: int, seed: int
) -> np.ndarray:
    given = (_at_time(outcomes, curves, n + 1, None) for n in range(curves.num_causes))
    draws: dict[str, Any] = {"subjects": subjects, "resamples": resamples, "seed": seed}
    return np.array([calibration_interval(**each, **draws) for each in given])


def _at_time(outcomes: Outcomes, curves: Curves, cause: int, time: float | None) -> dict[str, Any]:
    """Return the arguments of `calibration`. The time is by default the median duration."""
    at = as_time(np.median(outcomes.durations) if time is None else time)
    incidence = curves.incidence(at)[:, cause - 1, 0]
    return outcomes.arguments | {"incidence": incidence, "time": at, "cause": cause}


def _harrell(outcomes: Outcomes, curves: Curves, cause: int) -> float:
    risk = curves.of_cause(cause).risk()
    return harrell_concordance(risk=risk, cause=cause, **outcomes.arguments)


_CONCORDANCES: dict[str, Callable[..., float]] = {
    "c_td": concordance_of,
    "harrell": _harrell,
    "uno": uno_of,
}


def _brier_and_concordances(
    outcomes: Outcomes, curves: Curves, folds: np.ndarray | None = None
) -> list[float]:
    """Return the integrated Brier score, then each concordance for each cause.

    With `folds`, a concordance is the mean over them, since the risks of two models cannot be
    ranked against each other.
    """
    chosen: list[Any] = [slice(None)] if folds is None else [folds == n for n in np.unique(folds)]
    parts = [(outcomes[rows], curves[rows]) for rows in chosen]
    values = [
        or_nan(brier_of, outcomes, curves) if outcomes.entry.any() else brier_of(outcomes, curves)
    ]
    for score in _CONCORDANCES.values():
        for cause in range(1, curves.num_causes + 1):
            found = np.array([or_nan(score, *part, cause) for part in parts])
            values.append(math.nan if np.isnan(found).all() else float(np.nanmean(found)))
    return values
