"""Training an ensemble on a cohort."""

from __future__ import annotations

import numbers
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tfdist.deephit_settings import Monitor, Settings
from tfdist.errors import InputError
from tfdist.stopping import require_finite_loss, stopping_callbacks
from tfdist.survival._deephit import check_sizes
from tfdist.survival._ensemble import DeepHitEnsemble
from tfdist.survival._fitted import Fitted
from tfdist.survival._grid import TimeGrid
from tfdist.survival._loss import DeepHitLoss
from tfdist.survival._members import (
    FOLDS,
    MemberRows,
    Members,
    MembersConcordance,
    MembersLoss,
    held_out,
)
from tfdist.survival._outcomes import Outcomes, require_choice
from tfdist.survival._proportional import fit_hazards
from tfdist.tables.cohort import Cohort
from tfdist.tables.encoding import Feature, encode, learn_encoding
from tfdist.tables.subjects import outcome_of_subjects

# The linear models cost rows x inputs^2. With more rows they use a sample, and with more inputs
# they are left out.
MAX_LINEAR_ROWS, MAX_LINEAR_INPUTS = 20_000, 500
_VALIDATION_BATCH_SIZE = 1024


class Training:
    """An ensemble with its training and validation rows.

    With no `validation`, each member holds out rows of its own.
    """

    def __init__(
        self, settings: Settings, cohort: Cohort, validation: Cohort | None, grid: TimeGrid
    ) -> None:
        self._settings, self._cohort, self.grid = settings, cohort, grid
        self._loss = DeepHitLoss(settings.alpha, settings.sigma)
        self._features = learn_encoding(cohort.features)
        self._seen, self._unseen = _share_out(settings, self._features, cohort, validation)
        self._model = _build(settings, self._seen, grid, len(cohort.coding.causes))

    def fit_arguments(self, callbacks: Any = None) -> dict[str, Any]:
        """Return the arguments with which `tfdist.fit` trains the networks."""
        settings, seen, unseen, grid = self._settings, self._seen, self._unseen, self.grid
        members = Members(self._model)
        members.compile(_optimizer(settings), MembersLoss(settings.alpha, settings.sigma))
        scoring = [MembersConcordance(unseen, grid)] if settings.monitor == "concordance" else []
        at_nan, *early = stopping_callbacks(settings.patience, settings.monitor)
        return {
            "model": members,
            "x": seen.x,
            "y": seen.targets(grid),
            "batch_size": settings.batch_size,
            "epochs": settings.epochs,
            "callbacks": [at_nan, *scoring, *early, *(callbacks or ())],
            "validation_data": (unseen.x, unseen.targets(grid)),
            "validation_batch_size": max(settings.batch_size, _VALIDATION_BATCH_SIZE),
            "strategy": settings.strategy,
            "seed": int(settings.seed),
        }

    def finish(self, history: keras.callbacks.History) -> Fitted:
        """Fit the linear models and mix them with the trained networks, and return the result."""
        require_finite_loss(history, "Lower the learning rate, and keep sigma at 0.05 or more.")
        model, grid, cohort = self._model, self.grid, self._cohort
        if self._seen.x.shape[1] <= MAX_LINEAR_INPUTS:
            _fit_linear_models(model, grid, self._seen)
            unseen = self._unseen.at_most(MAX_LINEAR_ROWS)
            model.linear_share.assign(_best_linear_share(model, grid, unseen))
        model.compile(_optimizer(self._settings), self._loss)  # so the user can train it further
        model.optimizer.build(model.trainable_weights)
        logs = {name: list(map(float, values)) for name, values in history.history.items()}
        return Fitted(model, grid, self._features, cohort.roles, cohort.coding, logs)


def _check_settings(settings: Settings) -> None:
    """Check what the model, the loss and `tfdist.fit` do not check themselves."""
    for name in ("dropout", "alpha", "sigma", "learning_rate", "weight_decay"):
        if not isinstance(getattr(settings, name), numbers.Real):
            raise InputError(f"{name} is {getattr(settings, name)!r}. Pass a number.")
    require_choice("monitor", settings.monitor, Monitor)
    patience = 1 if settings.patience is None else settings.patience
    counts = {name: getattr(settings, name) for name in ("members", "max_bins", "epochs")}
    check_sizes(settings.dropout, **counts, patience=patience)
    if not (isinstance(settings.seed, numbers.Integral) and 0 <= settings.seed < 2**31):
        raise InputError(f"seed is {settings.seed!r}. Pass a whole number from 0 to 2147483647.")
    if not (settings.learning_rate > 0 and settings.weight_decay >= 0):
        raise InputError("learning_rate must be above 0, and weight_decay 0 or more.")


def grid_for(settings: Settings, cohort: Cohort) -> TimeGrid:
    _check_settings(settings)
    return TimeGrid.from_outcomes(
        cohort.durations, cohort.events, settings.max_bins, entry=cohort.entry
    )


def _share_out(
    settings: Settings, features: list[Feature], cohort: Cohort, validation: Cohort | None
) -> tuple[MemberRows, MemberRows]:
    def rows(part: Cohort) -> MemberRows:
        used = np.ones((len(part), settings.members), bool)
        return MemberRows(
            encode(features, part.features), Outcomes.of(part), used, part.entry is not None
        )

    whole = rows(cohort)
    if validation is not None:
        if not validation.events.any():
            raise InputError("The validation rows have no event. Pass more of them, or none.")
        _refuse_shared_subjects(cohort, validation)
        return whole, rows(validation)
    outcomes = outcome_of_subjects(cohort.subjects, cohort.events)
    if (count := np.count_nonzero(outcomes)) < FOLDS:
        raise InputError(
            f"The table has {count} subjects with an event. Training needs at least {FOLDS}."
        )
    apart = held_out(outcomes, settings.members, settings.seed)[cohort.subjects]
    seen, unseen = (replace(whole, used=used) for used in (~apart, apart))
    return seen[seen.used.sum(axis=1) > 0], unseen[unseen.used.sum(axis=1) > 0]


def _refuse_shared_subjects(cohort: Cohort, validation: Cohort) -> None:
    if cohort.ids is None:
        return
    if validation.ids is None:
        raise InputError(f'The validation frame has no column "{cohort.roles.id}". Add it.')
    if shared := sorted(set(cohort.ids) & set(validation.ids)):
        raise InputError(
            f'{len(shared):,} subjects, such as "{shared[0][:60]}", have both training and '
            "validation rows. Put each subject in one frame, or leave out validation."
        )


def _build(
    settings: Settings, seen: MemberRows, grid: TimeGrid, num_causes: int
) -> DeepHitEnsemble:
    names = "members", "shared_units", "head_units", "dropout", "time_basis"
    model = DeepHitEnsemble(
        num_causes,
        grid.num_bins,
        seed=int(settings.seed),
        **{name: getattr(settings, name) for name in names},
    )
    model.build((None, seen.x.shape[1]))
    # With no features, proportional hazards are the curve of the whole population.
    starts = [hazards for _, hazards in _fit_each(model, grid, seen, slice(0))]
    model.baseline.assign(np.array(starts)[:, :, None])
    return model


def _optimizer(settings: Settings) -> keras.Optimizer:
    rate, decay = float(settings.learning_rate), float(settings.weight_decay)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=decay)
    # Decay should pull each row towards the population's curve, not that curve towards a flat one.
    optimizer.exclude_from_weight_decay(var_names=["baseline"])
    return optimizer


def _fit_each(
    model: DeepHitEnsemble, grid: TimeGrid, seen: MemberRows, inputs: slice
) -> list[tuple[np.ndarray, np.ndarray]]:
    def fit(member: int) -> tuple[np.ndarray, np.ndarray]:
        own = sample[sample.used[:, member]]
        sizes = model.num_causes, model.num_bins
        return fit_hazards(own.x[:, inputs], own.bins(grid), *sizes, own.weights)

    sample = seen.at_most(MAX_LINEAR_ROWS)
    return [fit(0)] * model.members if sample.used.all() else list(map(fit, range(model.members)))


def _fit_linear_models(model: DeepHitEnsemble, grid: TimeGrid, seen: MemberRows) -> None:
    effects, starts = map(np.array, zip(*_fit_each(model, grid, seen, slice(None)), strict=True))
    model.linear_effects.assign(effects[..., None])
    model.linear_start.assign(starts[:, :, None])


def _best_linear_share(model: DeepHitEnsemble, grid: TimeGrid, unseen: MemberRows) -> float:
    """Return the linear models' share of the mixture that maximises the held-out likelihood."""
    bins, surprise = unseen.bins(grid), DeepHitLoss(1, reduction=None)
    outputs = [unseen.mean(part(unseen.x)) for part in (model.networks, model.linear_models)]
    shares = np.linspace(0, 1, 21)

    def log_likelihood(targets: np.ndarray) -> np.ndarray:
        networks, linear = (np.exp(-np.asarray(surprise(targets, o), np.float64)) for o in outputs)
        return np.log(networks + shares[:, None] * (linear - networks) + 1e-30) @ unseen.weights

    likelihood = log_likelihood(bins[:, :2])
    if unseen.delayed:  # as if censored at entry
        likelihood -= log_likelihood(bins[:, [2, 1]] * [1, 0])
    return float(shares[likelihood.argmax()])
