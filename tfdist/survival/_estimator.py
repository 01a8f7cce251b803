"""The DeepHit estimator for pandas frames, with the conventions of lifelines and scikit-learn."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import keras
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import tfdist
from tfdist import run_folder
from tfdist.deephit_settings import Settings
from tfdist.errors import InputError, did_you_mean, warn
from tfdist.survival import _explanation, _horizon_scores, _plots, _scikit, _scores
from tfdist.survival._calibration import Calibration
from tfdist.survival._columns import read_and_report, read_in_groups, roles_from
from tfdist.survival._curves import Curves, as_time, as_times
from tfdist.survival._fitted import Fitted
from tfdist.survival._grid import TimeGrid
from tfdist.survival._horizon import CalibrationCurve, DecisionCurve, Horizon
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._study import Study, run_study
from tfdist.survival._training import Training, grid_for
from tfdist.tables.cohort import Cohort, read_features, read_like
from tfdist.tables.events import Cause
from tfdist.tables.table import from_frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIT_ARGUMENTS = ["verbose", "callbacks", "checkpoint_dir", "checkpoint_every", "resume_from"]
_FIT_ARGUMENTS += ["resume_anyway", "time_limit", "compression", "stall_timeout"]
_STUDY_ARGUMENTS = ["verbose", "checkpoint_dir", "checkpoint_every", "resume_from", "resume_anyway"]
_COLUMN_ARGUMENTS = ["start", "end", "entry", "weights", "censored", "causes", "na", "id"]
_COLUMN_ARGUMENTS += ["categorical", "drop", "date_order"]


class DeepHitEstimator(Settings):
    """A survival model for pandas frames: it predicts when an event happens, and its cause.

    Each row is a subject. Every setting is an optional keyword, whose default is meant for any
    table. Methods that score a frame need the same columns of outcomes, entries and weights as the
    training frame; those that predict need only the features.

    Attributes:
        members: The number of networks to average. Default 5.
        max_bins: The most time bins. Default 48.
        shared_units: The widths of the shared layers. Default `(64,)`.
        head_units: The widths of each cause's layers. Default `(32,)`.
        dropout: The dropout rate after each hidden layer. Default 0.3.
        time_basis: The number of smooth curves over time that a head combines. Default 16.
        alpha: The weight of the likelihood against the ranking loss, from 0 to 1. Default 0.5.
        sigma: The scale of the ranking loss. Default 0.3.
        learning_rate: AdamW's learning rate. Default 0.005.
        weight_decay: AdamW's weight decay. Default 0.3.
        epochs: The most epochs. Default 100.
        batch_size: The global batch size. Default 128.
        patience: Stop after this many epochs with no better validation score, and keep the best
            weights. None trains every epoch. Default 10.
        monitor: The validation score to stop by: "loss", the default, or "concordance".
        seed: The same seed gives the same model on the same devices. Default 0.
        strategy: As in `tfdist.fit`. Prediction runs on one device. Default "auto".
        plan_: The `tfdist.Plan` that training ran with. None before `fit` and after `load`.
    """

    _state: Fitted | None = None
    plan_: tfdist.Plan | None = None

    def fit(
        self,
        frame: pd.DataFrame,
        duration: Any = None,
        event: str = "event",
        *,
        start: str | None = None,
        end: str | None = None,
        entry: str | None = None,
        weights: str | None = None,
        censored: Any = (),
        causes: Any = (),
        na: Any = (),
        id: str | None = None,
        categorical: str | Sequence[str] = (),
        drop: str | Sequence[str] = (),
        date_order: str | None = None,
        validation: pd.DataFrame | None = None,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        **fit_arguments: Any,
    ) -> Self:
        """Learn the feature encoding, the time grid and the model, and return this estimator.

        Args:
            frame: A row for each subject.
            duration: The column of times to the event or to censoring; by default "duration".
                Or scikit-survival's `y`, as in `fit(X, y)`.
            event: The column that says how each row ended: 0 or a cause, yes or no, or a name.
            start: A column of first dates, in place of `duration`. Times are then in days.
            end: The column of last dates that goes with `start`.
            entry: For delayed entry, the column of the times or dates when observation began.
            weights: A column of weights, which count in training and in every score.
            censored: The value or values of `event` that mean censored, where that is unclear.
            causes: The values of `event` that are competing causes, if they are names. A dict
                from each cause's name to its values merges them: {"death": ["dead", "died"]}.
            na: Codes for a missing feature, such as 999; or a dict from a column to its codes.
            id: The column that identifies a subject, whose rows then stay together.
            categorical: Columns of numbers to read as categories.
            drop: Columns to leave out.
            date_order: "dmy", "mdy" or "ymd", for dates in text that do not show it.
            validation: Rows that only decide when to stop. Unset, `frame` is cross-validated.
            y: An (event, time) record for each row, as in scikit-survival.
            sample_weight: With `y`, a weight for each row.
            **fit_arguments: For `tfdist.fit`, such as `verbose`, `callbacks` and `checkpoint_dir`.
        """
        self._check_names(fit_arguments, _FIT_ARGUMENTS, "fit")
        if y is None and not isinstance(duration, str | int | None):  # as in fit(X, y, weights)
            y, sample_weight = duration, sample_weight if isinstance(event, str) else event
        if y is not None:
            frame = _scikit.with_outcomes(frame, y, sample_weight)
            duration, event = _scikit.DURATION, _scikit.EVENT
            weights = weights if sample_weight is None else _scikit.WEIGHT
        elif sample_weight is not None:
            raise InputError("sample_weight goes with y. In a frame, name a column with weights.")
        roles = roles_from(
            duration,
            event,
            start=start,
            end=end,
            entry=entry,
            weights=weights,
            censored=censored,
            causes=causes,
            na=na,
            id=id,
            categorical=categorical,
            drop=drop,
            date_order=date_order,
        )
        cohort, held_out = read_and_report(frame, roles, fit_arguments.get("verbose", "auto")), None
        if validation is not None:
            table = from_frame(validation, "The validation frame")
            held_out = read_like(table, cohort.roles, cohort.coding, cohort.numeric_by_column)
        return self._fit_cohort(cohort, held_out, **fit_arguments)

    def cross_validate(
        self,
        frame: pd.DataFrame,
        duration: Any = None,
        event: str = "event",
        *,
        folds: int = 5,
        group: str | None = None,
        subgroups: str | None = None,
        **arguments: Any,
    ) -> Study:
        """Score DeepHit and Cox regression on every row by cross-validation, and fit on all rows.

        The folds and the final model train side by side, by `tfdist.fit_many`.

        Args:
            frame: As in `fit`.
            duration: As in `fit`.
            event: As in `fit`.
            folds: Each gets its share of every outcome.
            group: A column whose rows stay together, such as a subject or a hospital. It is not
                used as a feature.
            subgroups: A column by which `Study.scores_at` breaks its scores down.
            **arguments: Those of `fit` that name columns, and `verbose` and `checkpoint_dir`.
        """
        columns = {name: arguments.pop(name) for name in _COLUMN_ARGUMENTS if name in arguments}
        self._check_names(arguments, _STUDY_ARGUMENTS, "cross_validate")
        if not isinstance(duration, str | int | None):
            frame = _scikit.with_outcomes(frame, duration)
            duration, event = _scikit.DURATION, _scikit.EVENT
        roles = roles_from(duration, event, subgroups=subgroups, **columns)
        cohort, groups = read_in_groups(frame, roles, group, arguments.get("verbose", "auto"))
        return self._study_cohort(cohort, folds, groups, **arguments)

    @property
    def model_(self) -> keras.Model:
        """The trained Keras model, a `DeepHitEnsemble`."""
        return self._fitted.model

    @property
    def grid_(self) -> TimeGrid:
        """The time bins that the model was trained with."""
        return self._fitted.grid

    @property
    def causes_(self) -> list[Cause]:
        """The causes' names or numbers, in the order of the model's outputs."""
        return list(self._fitted.coding.causes)

    @property
    def history_(self) -> dict[str, list[float]]:
        """The training logs: for each name, such as "val_loss", one value per epoch."""
        return self._fitted.history

    def predict_survival_function(
        self, frame: pd.DataFrame, times: ArrayLike | None = None
    ) -> pd.DataFrame:
        """Return each subject's probability of no event by each time.

        As in lifelines, the result has a row for each time and a column for each subject. `times`
        is by default the edges of the time bins.
        """
        at = self._times(times)
        return _by_time(self._curves(frame).survival(at), at, frame)

    def predict_cumulative_incidence(
        self, frame: pd.DataFrame, times: ArrayLike | None = None, cause: Cause | None = None
    ) -> pd.DataFrame:
        """Return each subject's probability of `cause` by each time.

        The result has a row for each time and a column for each subject. `times` is by default the
        edges of the time bins. `cause` is one of `causes_`, and may be left out if there is only
        one.
        """
        at, number = self._times(times), self._fitted.cause_number(cause)
        return _by_time(self._curves(frame).of_cause(number).incidence(at)[:, 0], at, frame)

    def predict_median(self, frame: pd.DataFrame) -> pd.Series:
        """Return each subject's median survival time; infinity if it is beyond the follow-up."""
        return pd.Series(
            self._curves(frame).median(), _scikit.as_frame(frame).index, name="median_time"
        )

    def predict_risk(self, frame: pd.DataFrame, cause: Cause | None = None) -> pd.Series:
        """Return the share of the follow-up time that each subject is expected to lose to `cause`.

        This is the cumulative incidence averaged over time. With no `cause`, any event counts.
        """
        number = None if cause is None else self._fitted.cause_number(cause)
        return pd.Series(
            self._curves(frame).of_cause(number).risk(), _scikit.as_frame(frame).index, name="risk"
        )

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """Return `predict_risk` for any cause, as an array."""
        return self._curves(frame).risk()

    def score(self, frame: pd.DataFrame, y: Any = None, sample_weight: Any = None) -> float:
        """Return Antolini's concordance, averaged over the causes. Higher is better.

        The outcomes come from `y`, in scikit-survival's format, or else from `frame`'s columns.
        """
        cohort = self._cohort(frame, y=y, sample_weight=sample_weight)
        return _scores.mean_concordance(Outcomes.of(cohort), self._fitted.curves(cohort.features))

    def evaluate(
        self,
        frame: pd.DataFrame,
        bootstrap: int = 0,
        *,
        times: ArrayLike | None = None,
        subgroups: str | None = None,
    ) -> pd.DataFrame:
        """Return a table of scores for each cause, with the scores in its `value` column.

        The scores are the integrated Brier score, Antolini's, Harrell's and Uno's concordance, and
        the calibration error at the median duration.

        Args:
            frame: The rows to score, with their outcomes.
            bootstrap: A number of resamples, which adds a 95% interval as `low` and `high`.
            times: Horizons at which to give these scores instead: AUC, Brier score, observed over
                expected, and calibration slope.
            subgroups: With `times`, a column by which to break the scores down.
        """
        if subgroups is not None and times is None:
            raise InputError("subgroups breaks down the scores at given times. Pass times too.")
        cohort, causes = self._cohort(frame, subgroups), ["any", *self.causes_]
        if bootstrap and cohort.roles.id is not None and cohort.ids is None:
            warn(f'The frame has no column "{cohort.roles.id}", so each row is drawn alone.')
        curves = self._fitted.curves(cohort.features)
        if times is not None:
            self._times(times)  # warns of a time beyond the training rows
            return _horizon_scores.horizon_scores(cohort, curves, times, bootstrap, self.seed)
        judged = Outcomes.of(cohort), curves
        scores = _scores.all_scores(*judged)
        keys = [(name, causes[cause or 0]) for name, cause in scores]
        index = pd.MultiIndex.from_tuples(keys, names=["score", "cause"])
        table = pd.DataFrame({"value": list(scores.values())}, index)
        if bootstrap:
            intervals = _scores.all_intervals(*judged, cohort.subjects, bootstrap, self.seed)
            table[["low", "high"]] = intervals
        return table

    def calibration(
        self, frame: pd.DataFrame, time: float | None = None
    ) -> dict[Cause, Calibration]:
        """Return each cause's predicted and observed probabilities by `time`, in groups of rows.

        `time` is by default the median duration in `frame`.
        """
        judged, causes = self._judged(frame), enumerate(self.causes_, start=1)
        return {cause: _scores.calibration_of(*judged, number, time) for number, cause in causes}

    def calibration_curve(
        self, frame: pd.DataFrame, time: float, cause: Cause | None = None
    ) -> CalibrationCurve:
        """Return the smoothed calibration curve of `cause` by `time`, with a 95% band."""
        cohort = self._cohort(frame)
        return self._horizon(cohort, time, cause).calibration_curve(cohort.subjects)

    def decision_curve(
        self,
        frame: pd.DataFrame,
        time: float,
        cause: Cause | None = None,
        thresholds: ArrayLike | None = None,
    ) -> DecisionCurve:
        """Return the net benefit of treating those whose prediction reaches each threshold.

        The prediction is the probability of `cause` by `time`. By default the thresholds run from 0
        to its 99th percentile.
        """
        return self._horizon(self._cohort(frame), time, cause).decision_curve(thresholds)

    def permutation_importance(self, frame: pd.DataFrame, repeats: int = 5) -> pd.DataFrame:
        """Return how much worse the scores get when each column is shuffled.

        `importance` is the mean rise in the integrated Brier score, or fall in Uno's concordance,
        over `repeats` shuffles, and `std` is its standard deviation. `frame` should hold rows that
        training has not seen, with their outcomes.
        """
        cohort = self._cohort(frame)
        return _explanation.permutation_importance(self._fitted, cohort, repeats, self.seed)

    def partial_dependence(self, frame: pd.DataFrame, column: str, time: float) -> pd.DataFrame:
        """Return each cause's mean probability by `time`, with `column` set to each value in turn.

        The values are its categories, or up to 20 numbers from its 5th to its 95th percentile.
        """
        at = as_time(self._times(time))
        return _explanation.partial_dependence(self._fitted, self._features(frame), column, at)

    def plot_survival(self, frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
        """Plot each subject's survival curve, and return the axes."""
        curves = self.predict_survival_function(frame)
        return _plots.plot_survival(
            curves.index, curves.T, list(_scikit.as_frame(frame).index), ax=ax
        )

    def plot_incidence(
        self, frame: pd.DataFrame, cause: Cause | None = None, ax: Axes | None = None
    ) -> Axes:
        """Plot each subject's cumulative incidence of `cause`, and return the axes."""
        curves = self.predict_cumulative_incidence(frame, cause=cause)
        return _plots.plot_incidence(
            curves.index, curves.T, list(_scikit.as_frame(frame).index), cause=cause, ax=ax
        )

    def plot_calibration(
        self, frame: pd.DataFrame, time: float | None = None, ax: Axes | None = None
    ) -> Axes:
        """Plot the result of `calibration`, and return the axes."""
        return _plots.plot_calibration(self.calibration(frame, time), ax=ax)

    def plot_importance(
        self, frame: pd.DataFrame, repeats: int = 5, ax: Axes | None = None
    ) -> Axes:
        """Plot the columns with the highest `permutation_importance`, and return the axes."""
        return _plots.plot_importance(self.permutation_importance(frame, repeats), ax=ax)

    def plot_partial_dependence(
        self, frame: pd.DataFrame, column: str, time: float, ax: Axes | None = None
    ) -> Axes:
        """Plot the result of `partial_dependence`, and return the axes."""
        dependence = self.partial_dependence(frame, column, time)
        return _plots.plot_dependence(dependence, as_time(time), ax=ax)

    def plot_history(self, ax: Axes | None = None) -> Axes:
        """Plot the training and validation loss by epoch, and return the axes."""
        return _plots.plot_history(self.history_, ax=ax)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a run folder for `load` and `tfdist predict`. In a job, only rank 0 writes."""
        settings = {name: np.asarray(value).tolist() for name, value in self.get_params().items()}
        del settings["strategy"]  # it belongs to the machine
        manifest, path = {**self._fitted.manifest, "settings": settings}, Path(folder).expanduser()
        if tfdist.is_chief():
            run_folder.check_destination(path, "folder")
            run_folder.write(path, "survival", self.model_, manifest, {})

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Return the estimator in a folder written by `save` or by `tfdist fit --out`."""
        path = Path(folder).expanduser()
        manifest = run_folder.read_manifest(path)
        if manifest["task"] != "survival":
            raise InputError(f"{path} holds no survival model. Use keras.saving.load_model.")
        estimator = cls().set_params(**manifest.get("settings", {}))
        estimator._state = Fitted.load(path, manifest)
        return estimator

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name, as scikit-learn expects. `deep` has no effect."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change settings by name, and return this estimator. They apply from the next `fit`."""
        for name in settings.keys() - self.get_params().keys():
            raise InputError(
                f'There is no setting "{name}".{did_you_mean(name, self.get_params())}'
            )
        vars(self).update(settings)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=False))

    def __sklearn_is_fitted__(self) -> bool:
        return self._state is not None

    def _fit_cohort(
        self, cohort: Cohort, validation: Cohort | None, callbacks: Any = None, **arguments: Any
    ) -> Self:
        training = Training(self, cohort, validation, grid_for(self, cohort))
        history = tfdist.fit(**training.fit_arguments(callbacks), **arguments)
        self._state, self.plan_ = training.finish(history), history.plan
        return self

    def _study_cohort(
        self, cohort: Cohort, folds: int, groups: np.ndarray | None = None, **arguments: Any
    ) -> Study:
        groups = cohort.subjects if groups is None else groups
        study, self._state, history = run_study(self, cohort, folds, groups, **arguments)
        self.plan_ = history.plan
        return study

    def _check_names(self, arguments: Mapping[str, Any], known: list[str], method: str) -> None:
        for name in arguments.keys() - known:
            choices = ["duration", "event", *_COLUMN_ARGUMENTS, *known]
            choices += ["validation"] if method == "fit" else ["folds", "group", "subgroups"]
            hint = " Pass it to DeepHitEstimator(...)." if name in self.get_params() else ""
            raise InputError(
                f'{method} has no argument "{name}".{hint or did_you_mean(name, choices)}'
            )

    @property
    def _fitted(self) -> Fitted:
        if self._state is None:
            raise _NotFitted("This estimator is not trained. Call fit, or DeepHitEstimator.load.")
        return self._state

    def _features(self, frame: pd.DataFrame) -> pd.DataFrame:
        fitted = self._fitted
        usual, na = fitted.roles.usual_decimal, fitted.roles.na
        return read_features(
            from_frame(_scikit.as_frame(frame)), fitted.numeric_by_column, None, usual, na
        )

    def _curves(self, frame: pd.DataFrame) -> Curves:
        return self._fitted.curves(self._features(frame))

    def _cohort(
        self,
        frame: pd.DataFrame,
        subgroups: str | None = None,
        y: Any = None,
        sample_weight: Any = None,
    ) -> Cohort:
        fitted = self._fitted
        roles = dataclasses.replace(fitted.roles, subgroups=subgroups)
        if y is None and sample_weight is not None:
            raise InputError("sample_weight goes with y. In a frame, weights are a column.")
        if y is not None:
            frame = _scikit.with_outcomes(frame, y, sample_weight)
            own = _scikit.DURATION, _scikit.EVENT
            weights = None if roles.weights == _scikit.WEIGHT else roles.weights
            weights = weights if sample_weight is None else _scikit.WEIGHT
            roles = dataclasses.replace(
                roles, duration=own[0], event=own[1], start=None, end=None, weights=weights
            )
        return read_like(from_frame(frame), roles, fitted.coding, fitted.numeric_by_column)

    def _horizon(self, cohort: Cohort, time: float, cause: Cause | None) -> Horizon:
        number, at = self._fitted.cause_number(cause), as_time(self._times(time))
        return _horizon_scores.horizon_of(cohort, self._fitted.curves(cohort.features), number, at)

    def _judged(self, frame: pd.DataFrame) -> tuple[Outcomes, Curves]:
        cohort = self._cohort(frame)
        return Outcomes.of(cohort), self._fitted.curves(cohort.features)

    def _times(self, times: ArrayLike | None) -> np.ndarray:
        at = np.unique(self.grid_.edges) if times is None else as_times(times)
        self._fitted.warn_if_off_scale(at.max(initial=0))
        return at


class _NotFitted(InputError, AttributeError):
    """The estimator is untrained. An AttributeError too, so that `hasattr` returns False."""


def _by_time(values: np.ndarray, times: np.ndarray, frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(values.T, pd.Index(times, name="time"), _scikit.as_frame(frame).index)
