"""Cross-validation of DeepHit beside Cox regression, with an interval for every figure."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

import tfdist
from tfdist.deephit_settings import Settings
from tfdist.errors import InputError
from tfdist.survival import _horizon_scores, _scores
from tfdist.survival._cox import cox_curves
from tfdist.survival._curves import Curves
from tfdist.survival._fitted import Fitted
from tfdist.survival._grid import TimeGrid
from tfdist.survival._horizon import Horizon
from tfdist.survival._members import stratified_folds
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._training import Training, grid_for
from tfdist.tables.cohort import Cohort
from tfdist.tables.events import Cause
from tfdist.tables.subjects import outcome_of_subjects

# The jackknife splits the subjects into this many parts, and leaves out each in turn.
_JACKKNIFE_PARTS = 20
_MOST_FOLDS = 20
_UNBOUNDED = {"observed_over_expected": (0, np.inf), "calibration_slope": (-np.inf, np.inf)}

# A function that takes row numbers and a model's curves for all rows, and scores those rows.
Score = Callable[[np.ndarray, Curves], Sequence[float]]


@dataclass(frozen=True, repr=False)
class Study:
    """Cross-validated scores of DeepHit and Cox regression, from `DeepHitEstimator.cross_validate`.

    Each table has DeepHit's `value`, Cox regression's value `cox`, and their paired `difference`,
    each with the ends of a 95% interval.

    Attributes:
        folds: The fold in which each row was held out.
        curves: Each row's curves from the model that did not see it.
        cox_curves: The same from Cox regression, or None if it could not be fitted.
    """

    folds: np.ndarray
    curves: Curves
    cox_curves: Curves | None
    _cohort: Cohort
    _groups: np.ndarray
    _first_fold_model: Fitted
    _seed: int

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A table of every score of `DeepHitEstimator.evaluate`, by cause."""
        outcomes, causes = Outcomes.of(self._cohort), ["any", *self._cohort.coding.causes]
        keys = _scores.score_keys(self.curves.num_causes)

        def score(rows: np.ndarray, curves: Curves) -> list[float]:
            return list(_scores.all_scores(outcomes[rows], curves[rows], self.folds[rows]).values())

        table = self._compare(score, np.arange(len(outcomes)), [name for name, _ in keys])
        table.index = pd.MultiIndex.from_tuples(
            [(name, causes[cause or 0]) for name, cause in keys], names=["score", "cause"]
        )
        # A mean of distances is biased upwards, so it has an interval of its own.
        errors = table.index.get_level_values("score") == "calibration_error"
        for prefix, curves in (("", self.curves), ("cox_", self.cox_curves)):
            if curves is not None:
                table.loc[errors, [f"{prefix}low", f"{prefix}high"]] = (
                    _scores.calibration_intervals(outcomes, curves, self._groups, 200, self._seed)
                )
        return table

    def scores_at(self, times: ArrayLike) -> pd.DataFrame:
        """Return AUC, Brier score, observed over expected and calibration slope at these times.

        If the study was given `subgroups`, the table is broken down by them.
        """
        cohort, outcomes, tables = self._cohort, Outcomes.of(self._cohort), {}

        def score(time: float, cause: int, rows: np.ndarray, curves: Curves) -> list[float]:
            predicted = curves.incidence(time)[rows, cause - 1, 0]
            return _horizon_scores.values(outcomes[rows], predicted, time, cause)

        for key, rows, cause, counts in _horizon_scores.cells(cohort, times):
            names = pd.Index(_horizon_scores.SCORES)
            table = self._compare(partial(score, key[1], cause), rows, list(names))
            tables[key] = pd.DataFrame(counts, names).join(table.set_axis(names))
        table = pd.concat(tables, names=_horizon_scores.LEVELS)
        return table.droplevel("subgroup") if cohort.subgroups is None else table

    def horizon(self, time: float, cause: Cause | None = None) -> Horizon:
        """Return a `Horizon` of the out-of-fold predictions, for calibration or decision curves."""
        number = self._first_fold_model.cause_number(cause)
        return _horizon_scores.horizon_of(self._cohort, self.curves, number, time)

    def __repr__(self) -> str:
        return self.scores.round(3).to_string()

    def _compare(self, score: Score, rows: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
        """Return both models' scores and their difference, with jackknife intervals.

        Each replicate leaves out the same subjects for both models, so the difference is paired.
        """
        subjects = pd.factorize(self._groups[rows])[0]
        count = min(_JACKKNIFE_PARTS, subjects.max() + 1)
        part = np.random.default_rng(self._seed).permutation(subjects.max() + 1)[subjects] % count
        samples = [rows, *(rows[part != each] for each in range(count) if count > 1)]
        ours, cox = (
            np.array([score(each, curves) for each in samples])
            if curves is not None
            else np.full((len(samples), len(names)), np.nan)
            for curves in (self.curves, self.cox_curves)
        )
        bounds = np.transpose([_UNBOUNDED.get(name, (0, 1)) for name in names])
        columns: dict[str, Any] = {}
        for name, values in (("value", ours), ("cox", cox), ("difference", ours - cox)):
            ends = jackknife_interval(values[0], values[1:])
            prefix = "" if name == "value" else f"{name}_"
            low, high = ends if name == "difference" else np.clip(ends, *bounds)
            columns |= {name: values[0], f"{prefix}low": low, f"{prefix}high": high}
        return pd.DataFrame(columns)


def jackknife_interval(estimate: np.ndarray, replicates: np.ndarray) -> np.ndarray:
    """Return a 95% interval from `replicates`, each of which left out an equal part of the data."""
    count = len(replicates)
    if count < 2:
        return np.full((2, *np.shape(estimate)), np.nan)
    margin = stats.t.ppf(0.975, count - 1) * np.sqrt((count - 1) * replicates.var(axis=0))
    return np.array([estimate - margin, estimate + margin])


def run_study(
    settings: Settings, cohort: Cohort, folds: int, groups: np.ndarray, **fit_arguments: Any
) -> tuple[Study, Fitted, Any]:
    """Train all folds and the final model side by side; return the study, model and history."""
    grid = grid_for(settings, cohort)
    fold = _assign_folds(cohort, groups, folds, settings)
    whole = Training(settings, cohort, None, grid)
    with warnings.catch_warnings(action="ignore"):  # the whole table has already warned
        parts = [Training(settings, cohort[fold != each], None, grid) for each in range(folds)]
    runs = [each.fit_arguments() for each in (whole, *parts)]
    histories = tfdist.fit_many(runs, **fit_arguments)
    fitted, *of_folds = (each.finish(h) for each, h in zip((whole, *parts), histories, strict=True))
    ours, cox = [], []
    for number, model in enumerate(of_folds):
        held_out = cohort[fold == number].features
        with warnings.catch_warnings(action="ignore"):  # about values that only this fold has
            ours.append(model.curves(held_out))
        if None not in cox:
            cox.append(cox_curves(model, cohort[fold != number], held_out))
    joined = partial(_joined, grid, np.argsort(np.argsort(fold, kind="stable")))
    of_cox = None if None in cox else joined(cox)
    return (
        Study(fold, joined(ours), of_cox, cohort, groups, of_folds[0], settings.seed),
        fitted,
        histories[0],
    )


def _assign_folds(cohort: Cohort, groups: np.ndarray, folds: Any, settings: Settings) -> np.ndarray:
    if type(folds) is not int or not 2 <= folds <= _MOST_FOLDS:
        raise InputError(f"folds is {folds!r}. Pass a whole number from 2 to {_MOST_FOLDS}.")
    if settings.strategy not in ("auto", "single"):
        raise InputError('Each fold trains on one device, so strategy must be "auto" or "single".')
    outcomes = outcome_of_subjects(groups, cohort.events)
    for number, cause in enumerate(cohort.coding.causes, start=1):
        if (count := len(set(groups[cohort.events == number]))) < folds:
            raise InputError(
                f"Only {count} subjects or groups have cause {cause}, and each of {folds} "
                "folds needs one. Use fewer folds, or merge that cause with another."
            )
    return stratified_folds(outcomes, folds, settings.seed)[groups]


def _joined(grid: TimeGrid, order: np.ndarray, by_fold: Sequence[Any]) -> Curves:
    return Curves(grid.edges, np.concatenate([each.cumulative for each in by_fold], axis=2))[order]
