"""Scores and curves for predictions at one time horizon, as clinical studies report them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import censoring_survival, ipcw_weights, observed_incidence
from tfdist.survival._outcomes import Outcomes, needing_extra, probabilities

# A regression on fewer cases, or fewer controls, says nothing.
_FEWEST_ROWS = 5
_CURVE_POINTS, _MOST_STEPS = 50, 50
_KNOT_QUANTILES = (0.1, 0.5, 0.9)
_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class CalibrationCurve:
    """A smooth curve of observed against predicted probability, with a pointwise 95% band.

    Attributes:
        time: The time by which the event is counted.
        predicted: Evenly spaced predicted probabilities.
        observed: The estimated observed probability at each of them.
        low: The lower edge of the band.
        high: The upper edge of the band.
    """

    time: float
    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class DecisionCurve:
    """The net benefit of treating the rows whose prediction reaches each threshold.

    Attributes:
        time: The time by which the event is counted.
        thresholds: The predicted probabilities at or above which a row is treated.
        net_benefit: The net benefit of treating by the model, at each threshold.
        treat_all: The net benefit of treating every row, at each threshold.
    """

    time: float
    thresholds: np.ndarray
    net_benefit: np.ndarray
    treat_all: np.ndarray


class Horizon:
    """Scores and curves for the predicted probabilities of an event by one time.

    A case has the event by `time`, and a control does not: it outlasts `time`, or has another cause
    first. Rows censored by then get no weight, and the others are weighted by the inverse of a
    Kaplan-Meier curve of the censoring, as in R's riskRegression. A score that these rows cannot
    give is NaN.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        incidence: Each row's predicted probability of the event by `time`.
        time: The time by which the event is counted, within the rows' follow-up.
        cause: The cause that `incidence` predicts. By default, any event.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """

    def __init__(
        self,
        durations: ArrayLike,
        events: ArrayLike,
        incidence: ArrayLike,
        time: float,
        *,
        cause: int | None = None,
        entry: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        outcomes = Outcomes.checked(durations, events, entry, weights)
        duration, event = outcomes.durations, outcomes.events
        self._predicted = probabilities("incidence", incidence, len(event))
        if not 0 < time < duration.max():
            raise InputError(
                f"time is {time:g}, but these rows are followed only to {duration.max():g}. Pass a "
                "time above 0 and below that."
            )
        self.time, self._outcomes, self._cause = float(time), outcomes, cause
        ended = (duration <= time) & (event > 0)
        self._case = ended if cause is None else ended & (event == cause)
        followed = censoring_survival(outcomes, events_leave_first=True)
        self._weight = ipcw_weights(outcomes, followed, before=True)(time)
        # Late entrants are a sample of survivors, so they represent everyone only when weighted.
        self._population = self._weight if outcomes.entry.any() else outcomes.weights
        if not self._weight.any():
            raise InputError(f"No row has entered by time {time:g}. Pass a later time.")

    @property
    def cases(self) -> int:
        """The number of rows that have the event by `time`."""
        return int(self._case.sum())

    @property
    def auc(self) -> float:
        """The chance that a case's prediction is above a control's. Equal ones score a half."""
        if not self.cases:
            return np.nan
        rank = np.unique(self._predicted, return_inverse=True)[1]
        cases, controls = (np.bincount(rank, self._weight * k) for k in (self._case, ~self._case))
        return float(cases @ (controls.cumsum() - controls / 2) / (cases.sum() * controls.sum()))

    @property
    def brier(self) -> float:
        """The mean squared error of the predictions, weighted for censoring."""
        return float(self._weight @ (self._case - self._predicted) ** 2 / self._population.sum())

    @property
    def observed_over_expected(self) -> float:
        """The Aalen-Johansen incidence over the mean prediction. Above 1, predictions are low."""
        expected = np.average(self._predicted, weights=self._population)
        return float(self._observed(slice(None)) / expected) if expected else np.nan

    @property
    def calibration_slope(self) -> float:
        """The slope of a logistic regression on the predicted logits. Below 1 is too extreme."""
        try:
            return float(self._regress(np.vander(_logit(self._predicted), 2))[0])
        except InputError:
            return np.nan

    def calibration_curve(self, subjects: ArrayLike | None = None) -> CalibrationCurve:
        """Return the smoothed curve of observed against predicted probability, with a 95% band.

        It is a logistic regression on a natural cubic spline of the logits, with three knots, and
        spans the middle 98% of the predictions. The band comes from the sandwich variance, in which
        rows with the same value in `subjects` form one cluster.
        """
        logits = _logit(self._predicted)
        knots = np.unique(np.quantile(logits, _KNOT_QUANTILES))
        if len(knots) < 2:
            raise InputError("The predictions are nearly all the same, so there is no curve.")
        x = _natural_spline(logits, knots)
        coefficients = self._regress(x)
        residuals, information = self._derivatives(x, coefficients)
        labels = np.arange(len(x)) if subjects is None else np.asarray(subjects)
        if labels.shape != (len(x),):
            raise InputError(f"subjects has shape {labels.shape}. Pass one value a row.")
        subject = np.unique(labels, return_inverse=True)[1]
        scores = np.array([np.bincount(subject, column * residuals) for column in x.T])
        influence = np.linalg.solve(information, scores)

        first, last = np.quantile(self._predicted, [0.01, 0.99])
        predicted = np.linspace(first, last, _CURVE_POINTS)
        at = _natural_spline(_logit(predicted), knots)
        margin = _Z_95 * np.sqrt(np.sum(at @ (influence @ influence.T) * at, axis=1))
        lines = (_expit(at @ coefficients + side * margin) for side in (0, -1, 1))
        return CalibrationCurve(self.time, predicted, *lines)

    def decision_curve(self, thresholds: ArrayLike | None = None) -> DecisionCurve:
        """Return Vickers's net benefit at each threshold, with incidences by Aalen-Johansen.

        By default the thresholds reach the 99th percentile of the predictions.
        """
        if thresholds is None:
            top = np.clip(np.quantile(self._predicted, 0.99), 0.01, 0.99)
            thresholds = np.linspace(0, top, _CURVE_POINTS)
        limits = np.asarray(thresholds, np.float64)
        if limits.ndim != 1 or not ((limits >= 0) & (limits < 1)).all():
            raise InputError("thresholds must be a flat list of numbers from 0 to below 1.")

        def benefit(treated: np.ndarray, limit: float | np.ndarray) -> np.ndarray:
            true = self._observed(treated) if treated.any() else 0.0
            share = np.average(treated, weights=self._population)
            return share * (true - (1 - true) * limit / (1 - limit))

        by_model = np.array([benefit(self._predicted >= limit, limit) for limit in limits])
        return DecisionCurve(self.time, limits, by_model, benefit(self._predicted >= 0, limits))

    def _observed(self, rows: np.ndarray | slice) -> float:
        return float(observed_incidence(self._outcomes[rows], self.time, self._cause))

    def _regress(self, x: np.ndarray) -> np.ndarray:
        """Return the coefficients of a weighted logistic regression of being a case on `x`."""
        controls = int(np.count_nonzero(self._weight * ~self._case))
        if min(self.cases, controls) >= _FEWEST_ROWS and np.linalg.matrix_rank(x) == x.shape[1]:
            coefficients = np.zeros(x.shape[1])
            for _ in range(_MOST_STEPS):
                residuals, information = self._derivatives(x, coefficients)
                if np.linalg.cond(information) > 1e12:
                    break
                step = np.linalg.solve(information, residuals @ x)
                coefficients += step
                if np.abs(step).max() < 1e-8:
                    return coefficients
        raise InputError(
            f"By time {self.time:g} there are {self.cases} cases and {controls} controls, which "
            "are too few or too far apart for a regression. Use more rows, or another time."
        )

    def _derivatives(self, x: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's weighted residual, and the information matrix."""
        fitted = _expit(x @ beta)
        information = (x.T * (self._weight * fitted * (1 - fitted))) @ x
        return self._weight * (self._case - fitted), information


def _natural_spline(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return a natural cubic spline basis with one column per knot. It includes the intercept."""
    with needing_extra():
        from scipy.interpolate import CubicSpline
    basis = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inside = np.clip(values, knots[0], knots[-1])
    return basis(inside) + (values - inside)[:, None] * basis(inside, 1)


def _logit(probability: np.ndarray) -> np.ndarray:
    clipped = np.clip(probability, 1e-9, 1 - 1e-9)
    return np.log(clipped / (1 - clipped))


def _expit(logit: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logit))
