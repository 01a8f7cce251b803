import itertools
import tracemalloc

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from scipy.integrate import simpson

from tfdist.errors import InputError
from tfdist.survival import concordance_td, integrated_brier_score


def random_case(seed):
    """Few distinct times and values, so that every kind of tie occurs."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(5, 60)
    durations = rng.integers(0, rng.choice([4, 40]), rows).astype(float)
    events = rng.integers(0, 3, rows)
    durations[:2], events[0] = (0, 3), 1
    times = np.unique(rng.integers(0, 40, rng.integers(1, 8)))
    return durations, events, rng.random((rows, len(times))).round(rng.choice([1, 6])), times


def step(curve, times, time):
    return curve[max(np.sum(times <= time) - 1, 0)]


def pairwise_concordance(durations, events, survival, times):
    scores = []
    for i, j in itertools.permutations(range(len(durations)), 2):
        a, b = step(survival[i], times, durations[i]), step(survival[j], times, durations[i])
        tied = durations[i] == durations[j]
        if tied and events[i] and events[j]:
            scores.append(1 if a == b else 0.5)
        elif events[i] and durations[i] <= durations[j]:
            scores.append((a < b) + (a == b) / 2)
        elif tied and events[j]:
            scores.append((b < a) + (a == b) / 2)
    return np.mean(scores)


def row_by_row_brier(durations, events, survival, times):
    uncensored = KaplanMeierFitter().fit(durations + 1, events == 0).predict
    before = uncensored(durations + 0.5).to_numpy()
    points = np.linspace(durations.min(), durations.max(), 100)
    scores = []
    for point, now in zip(points, uncensored(points + 1), strict=True):
        errors, weights = [], []
        for duration, event, curve, then in zip(durations, events, survival, before, strict=True):
            if duration > point or event:
                errors.append(((duration > point) - step(curve, times, point)) ** 2)
                weights.append(1 / (now if duration > point else then))
        scores.append(np.average(errors, weights=weights))
    return simpson(scores, x=points) / np.ptp(points)


def test_scores_equal_pycox(pycox):
    case = [pycox[name] for name in ("duration", "event", "survival", "times")]
    assert concordance_td(*case) == pytest.approx(pycox["concordance"], abs=1e-12)
    brier = integrated_brier_score(*case, at=pycox["times"])
    assert brier == pytest.approx(pycox["integrated_brier"], abs=1e-12)


@pytest.mark.parametrize("seed", range(30))
def test_concordance_equals_the_pairwise_definition(seed):
    case = random_case(seed)
    assert concordance_td(*case) == pytest.approx(pairwise_concordance(*case), abs=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_brier_score_equals_the_row_by_row_definition(seed):
    case = random_case(seed)
    assert integrated_brier_score(*case) == pytest.approx(row_by_row_brier(*case), abs=1e-12)


def test_many_rows_score_in_linear_memory():
    rng = np.random.default_rng(0)
    durations, times = rng.exponential(size=100_000), np.linspace(0, 3, 10)
    perfect = np.repeat(durations[:, None] / durations.max(), len(times), axis=1)
    tracemalloc.start()
    score = concordance_td(durations, rng.integers(0, 2, len(durations)), perfect, times)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score == 1
    assert peak < 200 * len(durations)


@pytest.mark.parametrize("score", [concordance_td, integrated_brier_score])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"durations": [1, -2]}, r"durations\[1\] is -2"),
        ({"durations": [np.nan, 2]}, r"durations\[0\] is nan"),
        ({"events": [1, 0.5]}, r"events\[1\] is 0.5"),
        ({"events": [1]}, "one value a row"),
        ({"events": [0, 0]}, "Every row is censored"),
        ({"survival": np.ones((3, 2))}, "one row a subject"),
        ({"survival": [[1, 1, 1], [1, np.nan, 1]]}, r"survival\[1\] holds NaN"),
        ({"times": [0, 2, 1]}, "increasing"),
    ],
)
def test_bad_input_is_refused_by_name(score, change, message):
    good = {"durations": [1, 2], "events": [1, 0], "survival": np.ones((2, 3)), "times": [0, 1, 2]}
    with pytest.raises(InputError, match=message):
        score(**{**good, **change})
