"""The scores that the estimator and the command line report, and their intervals."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tfdist.errors import InputError
from tfdist.survival import (
    Curves,
    Horizon,
    bootstrap_interval,
    brier_score,
    calibration,
    calibration_interval,
    harrell_concordance,
    uno_concordance,
)
from tfdist.survival._horizon_scores import SCORES
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._scores import all_intervals, all_scores

# From benchmarks/survival/references.py.
OUTSIDE = json.loads(Path(__file__).with_name("outside_scores.json").read_text())
DURATIONS, EVENTS = np.array(OUTSIDE["duration"]), np.array(OUTSIDE["event"])
# From benchmarks/survival/references.R.
FROM_R = json.loads(Path(__file__).with_name("outside_horizons.json").read_text())
CURVES = Curves(np.array(OUTSIDE["edges"]), np.array(OUTSIDE["cumulative"]))


def test_every_reported_score_equals_an_outside_librarys():
    scores = all_scores(Outcomes.checked(DURATIONS, EVENTS), CURVES)
    assert len(scores) == 9
    for (name, cause), value in scores.items():
        expected = OUTSIDE[name] if cause is None else OUTSIDE[name][cause - 1]
        assert value == pytest.approx(expected, abs=1e-12), (name, cause)


@pytest.mark.parametrize("cause", [1, 2])
def test_scores_of_one_cause_equal_those_of_hazardous(cause):
    own = CURVES.of_cause(cause)
    tied = harrell_concordance(DURATIONS // 5, EVENTS, own.risk(), cause=cause)
    assert tied == pytest.approx(OUTSIDE["harrell_tied"][cause - 1], abs=1e-12)
    options = {"cause": cause, "convention": "scikit-survival"}
    brier = brier_score(DURATIONS, EVENTS, own.survival, [5, 20], **options)
    assert brier == pytest.approx(OUTSIDE["brier_at_5_and_20"][cause - 1], abs=1e-12)


@pytest.mark.parametrize("cause", [1, 2])
def test_everything_at_a_horizon_equals_rs_with_tied_times_and_predictions(cause):
    predicted = (np.floor(CURVES.cumulative[2, cause - 1] * 50) + 1) / 53
    expected = FROM_R["causes"][cause - 1]
    horizon = Horizon(DURATIONS // 3 + 1, EVENTS, predicted, 6, cause=cause)
    curve = horizon.calibration_curve(subjects=np.arange(90) // 2)
    decisions = horizon.decision_curve([0.1, 0.3])
    found = {name: getattr(horizon, name) for name in SCORES}
    found |= {name: getattr(curve, name)[::7] for name in ("observed", "low", "high")}
    found |= {name: getattr(decisions, name) for name in ("net_benefit", "treat_all")}
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-7, rtol=0, err_msg=name)


def test_a_horizon_that_the_rows_cannot_judge_is_nan_or_refused():
    durations, risk = np.arange(1, 41), np.linspace(0.9, 0.1, 40)
    no_case = Horizon(durations, durations > 30, risk, 20)
    assert np.isnan([no_case.auc, no_case.calibration_slope]).all()
    perfect = Horizon(durations, np.ones(40), risk, 20)
    assert perfect.auc == 1 and np.isnan(perfect.calibration_slope)
    with pytest.raises(InputError, match="20 cases and 20 controls"):
        perfect.calibration_curve()
    assert np.isnan(Horizon(durations, np.ones(40), np.full(40, 0.3), 20).calibration_slope)
    with pytest.raises(InputError, match="followed only to 40"):
        Horizon(durations, np.ones(40), risk, 40)


def test_with_no_censoring_unos_competing_concordance_is_harrells_through_every_tie():
    durations, events, risk = np.random.default_rng(0).integers(1, [6, 4, 5], (80, 3)).T
    unweighted = harrell_concordance(durations, events, risk, cause=2)
    assert uno_concordance(durations, events, risk, cause=2) == pytest.approx(unweighted, abs=1e-12)
    with pytest.raises(InputError, match="No row has cause 4"):
        uno_concordance(durations, events, risk, cause=4)


@pytest.mark.parametrize("resamples", [2, 20])
def test_every_interval_holds_its_estimate(resamples):
    values = list(all_scores(Outcomes.checked(DURATIONS, EVENTS), CURVES).values())
    low, high = all_intervals(
        Outcomes.checked(DURATIONS, EVENTS), CURVES, np.arange(90), resamples, 0
    ).T
    assert (low <= values).all() and (values <= high).all() and (low < high).all()


@pytest.mark.parametrize("factor", [1, 0.6])
def test_the_interval_of_a_calibration_error_holds_the_true_error(factor):
    rng = np.random.default_rng(0)
    rate = np.exp(rng.normal(size=1000))
    waits = rng.exponential(1 / np.c_[np.full_like(rate, 0.5), rate])
    truth = -np.expm1(-rate)
    case = waits.min(axis=1), waits.argmin(axis=1), factor * truth, 1
    low, high = calibration_interval(*case, resamples=60)
    assert low <= (1 - factor) * truth.mean() <= high and low < calibration(*case).error < high
    assert high - low < 0.15


def test_a_bootstrap_draws_subjects_as_scipy_draws_rows():
    values = np.random.default_rng(0).exponential(size=100)
    expected = stats.bootstrap([values], np.mean, method="percentile", random_state=0)
    five_each = np.tile(values, 5)
    subjects = np.tile([f"p{n}" for n in range(100)], 5)
    found = bootstrap_interval(np.mean, five_each, groups=subjects, resamples=4000)
    np.testing.assert_allclose(found, expected.confidence_interval, atol=0.015)
    assert np.ptp(bootstrap_interval(np.mean, five_each)) < 0.6 * np.ptp(found)
