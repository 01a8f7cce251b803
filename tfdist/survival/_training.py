"""From subjects to a trained ensemble."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np

import tfdist
from tfdist.errors import InputError, TfdistError
from tfdist.survival._ensemble import DeepHitEnsemble
from tfdist.survival._fitted import Fitted
from tfdist.survival._grid import TimeGrid
from tfdist.survival._loss import DeepHitLoss
from tfdist.survival._members import FOLDS, Members, MembersConcordance, MembersLoss, Rows, held_out
from tfdist.survival._proportional import fit_hazards
from tfdist.survival._settings import Settings
from tfdist.tables.cohort import Cohort
from tfdist.tables.encoding import Feature, encode, learn_encoding
from tfdist.tables.subjects import outcome_of_subjects

# The linear models cost rows x inputs^2. Beyond these, they see a sample, or are left out.
MAX_LINEAR_ROWS, MAX_LINEAR_INPUTS = 20_000, 500
_VALIDATION_BATCH_SIZE = 1024


class Diverged(TfdistError):
    pass


def train(
    settings: Settings,
    cohort: Cohort,
    validation: Cohort | None,
    **fit_arguments: Any,
) -> tuple[Fitted, keras.callbacks.History]:
    """With no `validation`, every row trains most members and validates the others."""
    settings.check()
    loss = DeepHitLoss(settings.alpha, settings.sigma)
    features = learn_encoding(cohort.features)
    grid = TimeGrid.from_outcomes(cohort.durations, cohort.events, settings.max_bins)
    seen, unseen = _share_out(settings, features, cohort, validation)
    model = _build(settings, seen, grid, len(cohort.coding.causes))
    history = _train_networks(settings, model, grid, seen, unseen, fit_arguments)
    if seen.x.shape[1] <= MAX_LINEAR_INPUTS:
        _fit_linear_models(model, grid, seen)
        model.linear_share.assign(_best_linear_share(model, grid, unseen.at_most(MAX_LINEAR_ROWS)))
    model.compile(_optimizer(settings), loss)  # so that Keras can evaluate it, or go on
    model.optimizer.build(model.trainable_weights)
    logs = {name: list(map(float, values)) for name, values in history.history.items()}
    return Fitted(model, grid, features, cohort.roles, cohort.coding, logs), history


def _share_out(
    settings: Settings, features: list[Feature], cohort: Cohort, validation: Cohort | None
) -> tuple[Rows, Rows]:
    def rows(part: Cohort) -> Rows:
        used = np.ones((len(part), settings.members), bool)
        return Rows(encode(features, part.features), part.durations, part.events, used)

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
    seen, unseen = (Rows(whole.x, whole.durations, whole.events, used) for used in (~apart, apart))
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


def _build(settings: Settings, seen: Rows, grid: TimeGrid, num_causes: int) -> DeepHitEnsemble:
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


def _train_networks(
    settings: Settings,
    model: DeepHitEnsemble,
    grid: TimeGrid,
    seen: Rows,
    unseen: Rows,
    fit_arguments: dict[str, Any],
) -> keras.callbacks.History:
    members = Members(model)
    members.compile(_optimizer(settings), MembersLoss(settings.alpha, settings.sigma))
    callbacks = [keras.callbacks.TerminateOnNaN()]
    by_concordance = settings.monitor == "concordance"
    if by_concordance:
        callbacks.append(MembersConcordance(unseen, grid))
    if settings.patience is not None:
        callbacks.append(
            keras.callbacks.EarlyStopping(
                f"val_{settings.monitor}",
                patience=settings.patience,
                mode="max" if by_concordance else "min",
                restore_best_weights=True,
            )
        )
    history = tfdist.fit(
        members,
        seen.x,
        seen.targets(grid),
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        callbacks=[*callbacks, *(fit_arguments.pop("callbacks", None) or ())],
        validation_data=(unseen.x, unseen.targets(grid)),
        validation_batch_size=max(settings.batch_size, _VALIDATION_BATCH_SIZE),
        strategy=settings.strategy,
        seed=int(settings.seed),
        **fit_arguments,
    )
    losses = history.history.get("loss", [])
    if losses and not math.isfinite(losses[-1]):
        raise Diverged(
            f"The loss became {losses[-1]} in epoch {len(losses)}, so nothing was saved. "
            "Lower the learning rate, and keep sigma at 0.05 or more."
        )
    return history


def _fit_each(
    model: DeepHitEnsemble, grid: TimeGrid, seen: Rows, inputs: slice
) -> list[tuple[np.ndarray, np.ndarray]]:
    def fit(member: int) -> tuple[np.ndarray, np.ndarray]:
        own = sample[sample.used[:, member]]
        targets = grid.targets(own.durations, own.events)
        return fit_hazards(own.x[:, inputs], targets, model.num_causes, model.num_bins)

    sample = seen.at_most(MAX_LINEAR_ROWS)
    return [fit(0)] * model.members if sample.used.all() else list(map(fit, range(model.members)))


def _fit_linear_models(model: DeepHitEnsemble, grid: TimeGrid, seen: Rows) -> None:
    effects, starts = map(np.array, zip(*_fit_each(model, grid, seen, slice(None)), strict=True))
    model.linear_effects.assign(effects[..., None])
    model.linear_start.assign(starts[:, :, None])


def _best_linear_share(model: DeepHitEnsemble, grid: TimeGrid, unseen: Rows) -> float:
    """The share under which the unseen rows are likeliest."""
    targets, surprise = (
        grid.targets(unseen.durations, unseen.events),
        DeepHitLoss(1, reduction=None),
    )
    networks, linear = (
        np.exp(-np.asarray(surprise(targets, unseen.mean(outputs(unseen.x))), np.float64))
        for outputs in (model.networks, model.linear_models)
    )
    shares = np.linspace(0, 1, 21)
    mixed = networks + shares[:, None] * (linear - networks)
    return float(shares[np.log(mixed + 1e-30).sum(axis=1).argmax()])
