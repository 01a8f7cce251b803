"""Delayed entry, row weights and scikit-survival's `y`."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index

from tfdist import survival
from tfdist.errors import InputError
from tfdist.survival import DeepHitEstimator, Horizon, TimeGrid
from tfdist.survival._cox import cox_curves


def population(rows, seed, earliest=0.0):
    """The hazard is exp(x) / 10. Most subjects are seen only if they last to their entry."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    time = earliest + rng.exponential(10 * np.exp(-x))
    entry = earliest + np.where(rng.random(rows) < 0.25, 0, rng.uniform(0, 12, rows))
    censoring = entry + rng.exponential(25, rows)
    columns = {"duration": np.minimum(time, censoring), "event": (time <= censoring) * 1}
    return pd.DataFrame(columns | {"entry": entry, "x": x}), time


def true_survival(frame, times):
    return np.exp(-np.outer(np.exp(frame.x), times) / 10)


def scores(durations, events, risk, time, cause=None, **more):
    times, incidence = np.array([time / 2, time]), 1 / (1 + np.exp(-risk))
    alive, more = 1 - np.outer(incidence, [0.5, 1]), more | {"cause": cause}
    at = Horizon(durations, events, incidence, time, **more)
    return [
        survival.uno_concordance(durations, events, risk, tau=time, **more),
        *survival.brier_score(durations, events, alive, times, **more),
        *survival.aalen_johansen(durations, events, times, **more),
        *(at.auc, at.brier, at.observed_over_expected, at.calibration_slope),
        *at.decision_curve([0.3, 0.5]).net_benefit,
    ]


def test_scores_of_those_who_entered_are_those_of_the_whole_population():
    frame, time = population(60_000, 0)
    truth = scores(time, np.ones(len(time)), frame.x.to_numpy(), 8.0)
    seen = frame[frame.entry < frame.duration]
    given = seen.duration, seen.event, seen.x.to_numpy(), 8.0
    np.testing.assert_allclose(scores(*given, entry=seen.entry), truth, 0.03, 0.005)
    assert np.abs(np.subtract(scores(*given), truth)).max() > 0.1


def tied_rows(seed):
    rng = np.random.default_rng(seed)
    durations, events = rng.integers(1, 12, 80).astype(float), rng.integers(0, 3, 80)
    entry = np.floor(durations * rng.random(80)) * (rng.random(80) < 0.6)
    return durations, events, rng.integers(-4, 5, 80) / 4, entry, rng.integers(1, 4, 80)


@pytest.mark.parametrize("seed", range(6))
def test_a_whole_weight_counts_as_so_many_copies(seed):
    durations, events, risk, entry, weights = tied_rows(seed)
    entry, copies = entry * (seed % 2), np.repeat(np.arange(80), weights)
    weighted = scores(durations, events, risk, 6.0, 1, entry=entry, weights=weights)
    copied = scores(durations[copies], events[copies], risk[copies], 6.0, 1, entry=entry[copies])
    np.testing.assert_allclose(weighted, copied, 1e-7, 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_a_pair_counts_by_both_weights_and_only_if_the_rival_has_entered(seed):
    durations, events, risk, entry, weights = tied_rows(seed)
    ended, more = events > 0, {"entry": entry, "weights": weights}
    outlasts = (durations > durations[:, None]) | ((durations == durations[:, None]) & ~ended)
    pairs = np.outer(weights * ended, weights) * outlasts * (entry < durations[:, None])
    above, equal = ((pairs * test(risk[:, None], risk)).sum() for test in (np.greater, np.equal))
    found = survival.harrell_concordance(durations, ended, risk, **more)
    assert found == pytest.approx((above + equal / 2) / pairs.sum())
    for times in np.arange(12.0), np.array([0.0, 5.0]):
        alive = np.outer(0.5 - risk / 4, np.ones(len(times)))
        found = survival.concordance_td(
            durations, ended, alive, times, convention="antolini", **more
        )
        assert found == pytest.approx(above / pairs.sum())
    plain = survival.harrell_concordance(durations, ended, risk)
    assert plain == pytest.approx(concordance_index(durations, -risk, ended))
    # lifelines counts a row as at risk at the very time of its entry.
    theirs = KaplanMeierFitter().fit(durations, ended, entry=entry + 0.5, weights=weights)
    found = 1 - survival.aalen_johansen(durations, events, [3, 7], **more)
    np.testing.assert_allclose(found, theirs.predict([3, 7]))


def test_the_brier_score_passes_over_times_at_which_nobody_is_followed():
    outcomes, alive = ([2, 8, 9, 10], [0, 1, 0, 1]), np.full((4, 1), 0.5)
    assert survival.integrated_brier_score(
        *outcomes, alive, [0], entry=[1, 5, 5, 5]
    ) == pytest.approx(0.25)


def test_the_loss_is_conditional_on_lasting_to_the_entry():
    grid, mass = TimeGrid((1.0, 2.0, 3.0)), np.log([[[0.1, 0.2, 0.3, 0.4]]] * 3)
    targets = grid.targets([2.5, 3, 2], [1, 0, 1], entry=[1, 1.5, 0])
    losses = survival.DeepHitLoss(alpha=1, reduction=None)(targets, mass)
    np.testing.assert_allclose(np.exp(-np.asarray(losses)), [0.3 / 0.9, 0.4 / 0.8, 0.2], 1e-6)


def test_adapt_starts_from_the_curve_of_the_whole_population():
    frame, time = population(20_000, 4)
    seen = frame[frame.entry < frame.duration]
    grid, model = TimeGrid(tuple(range(1, 13))), survival.DeepHit(1, 12)
    model.adapt(grid.targets(seen.duration, seen.event, entry=seen.entry))
    found = grid.survival(np.asarray(model.baseline)[None], [4, 8])[0]
    np.testing.assert_allclose(found, [np.mean(time > 4), np.mean(time > 8)], atol=0.02)


def test_training_with_delayed_entry_finds_the_true_curves(tmp_path):
    frame, _ = population(3000, 1, earliest=60.0)  # as on a scale of age
    seen = frame[frame.entry < frame.duration]
    model = DeepHitEstimator(max_bins=16).fit(seen, entry="entry", verbose=0)
    model.save(tmp_path)
    new, times = frame[:300], np.array([0.0, 3, 8])
    found = DeepHitEstimator.load(tmp_path).predict_survival_function(new, 60 + times).T
    assert np.abs(found - true_survival(new, times)).mean(axis=None) < 0.025
    cox = cox_curves(model._fitted, model._cohort(seen), model._features(new))
    assert np.abs(cox.survival(60 + times) - true_survival(new, times)).mean() < 0.02
    ignoring = CoxPHFitter().fit(seen.drop(columns="entry"), "duration", "event")
    wrong = ignoring.predict_survival_function(new, 60 + times).T
    assert np.abs(wrong - true_survival(new, times)).mean(axis=None) > 0.08
    table = model.evaluate(seen, times=[68]).value
    assert table[68, 1, "observed_over_expected"] == pytest.approx(1, abs=0.07)


@pytest.mark.beyond_core
def test_weights_undo_a_sampling_of_the_outcomes():
    frame, time = population(5000, 2)
    frame = frame.assign(duration=time, event=1, w=np.where(time > 6, 5.0, 1.0)).drop(
        columns="entry"
    )
    sample = frame[(time <= 6) | (np.arange(5000) % 5 == 0)]
    model = DeepHitEstimator(max_bins=16).fit(sample, weights="w", verbose=0)
    found = model.predict_survival_function(frame[:300], [3, 8]).T
    assert np.abs(found - true_survival(frame[:300], [3, 8])).mean(axis=None) < 0.04
    cox = cox_curves(model._fitted, model._cohort(sample), model._features(frame[:300]))
    assert np.abs(cox.survival([3, 8]) - true_survival(frame[:300], [3, 8])).mean() < 0.03


@pytest.mark.parametrize(
    ("role", "value", "message"),
    [
        ("entry", 99.0, "before the row's end"),
        ("entry", np.nan, "An entry is"),
        ("weights", 0.0, "above 0"),
    ],
)
def test_a_bad_entry_or_weight_is_named(role, value, message):
    frame = pd.DataFrame(
        {"duration": [5.0, 6, 7], "event": 1, "x": [1, 2, 3], "own": [1, value, 1]}
    )
    with pytest.raises(InputError, match=f"own.*{message}"):
        DeepHitEstimator().fit(frame, **{role: "own"})


def test_scikit_survivals_y_works_in_a_pipeline():
    pytest.importorskip("sklearn")
    from sklearn.inspection import permutation_importance
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame, _ = population(400, 3)
    x = np.c_[np.random.default_rng(0).normal(size=400), frame.x]
    y = np.rec.fromarrays([frame.event == 1, frame.duration], names="cens,time")
    pipeline = make_pipeline(StandardScaler(), DeepHitEstimator(epochs=15, max_bins=8)).fit(x, y)
    assert pipeline.score(x, y) > 0.68 and pipeline.predict(x).shape == (400,)
    assert pipeline[-1].predict_survival_function(x[:3], [5]).shape == (1, 3)
    assert pipeline.score(x, y, sample_weight=1 + (frame.x > 1)) != pipeline.score(x, y)
    noise, signal = permutation_importance(pipeline, x, y, n_repeats=2).importances_mean
    assert signal > 0.1 > 0.03 > noise
    with pytest.raises(InputError, match="above 0"):
        DeepHitEstimator().fit(x, y, np.zeros(400))
    with pytest.raises(InputError, match=r"an \(event, time\) record"):
        DeepHitEstimator().fit(x, frame.duration.to_numpy())
