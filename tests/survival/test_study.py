"""Cross-validation of the estimator."""

import numpy as np
import pandas as pd
import pytest

from tfdist.errors import InputError
from tfdist.survival import DeepHitEstimator, harrell_concordance
from tfdist.survival._study import jackknife_interval

QUICK = {"epochs": 25, "max_bins": 8, "members": 2}


def patients(rows):
    """The risk is highest at both ends of x, which Cox regression cannot see."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, rows)
    time, censoring = rng.exponential(10 * np.exp(-(x**2))), rng.exponential(30, rows)
    columns = {"duration": np.minimum(time, censoring), "event": (time < censoring) * 1}
    return pd.DataFrame(columns | {"x": x, "site": np.arange(rows) % 8, "who": np.arange(rows)})


def test_a_study_tells_deephit_from_cox_and_ends_with_the_model_of_all_rows():
    frame, model = patients(600), DeepHitEstimator(**QUICK)
    study = model.cross_validate(frame, folds=2, group="site", id="who", verbose=0)
    assert (frame.assign(fold=study.folds).groupby("site").fold.nunique() == 1).all()
    for table in study.scores, study.scores_at([3]):
        for value, prefix in ("value", ""), ("cox", "cox_"), ("difference", "difference_"):
            assert table[value].between(table[f"{prefix}low"], table[f"{prefix}high"]).all()
        np.testing.assert_allclose(table.difference, table.value - table.cox)
    harrell = study.scores.loc["harrell", 1]
    assert harrell.cox_low < 0.53 and harrell.difference_low > 0.1
    by_fold = [
        harrell_concordance(frame.duration[rows], frame.event[rows], study.curves.risk()[rows])
        for rows in (study.folds == 0, study.folds == 1)
    ]
    assert harrell.value == pytest.approx(np.mean(by_fold))
    alone = DeepHitEstimator(**QUICK, strategy="single").fit(
        frame, id="who", drop="site", verbose=0
    )
    np.testing.assert_array_equal(model.predict(frame), alone.predict(frame))


def test_a_group_does_not_hide_start_stop_rows():
    frame = patients(60).assign(who=np.arange(60) // 2, site=np.arange(60) // 20)
    frame = frame.assign(duration=np.tile([4, 9], 30), begin=np.tile([0, 4], 30))
    with pytest.raises(InputError, match="start-stop rows"):
        DeepHitEstimator().cross_validate(frame, id="who", entry="begin", group="site")


def test_the_jackknife_covers_the_truth_95_times_in_100():
    parts = np.random.default_rng(0).normal(size=(20, 4000))
    low, high = jackknife_interval(parts.mean(axis=0), (parts.sum(axis=0) - parts) / 19)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "from 2 to 20"),
        ({"fold": 3}, 'Did you mean "folds"'),
        ({"group": "who", "id": "site"}, "rows in two groups"),
        ({"event": "rare", "drop": ["event", "who"]}, "Only 2 subjects or groups have cause 2"),
    ],
)
def test_a_study_that_cannot_be_made_is_refused(arguments, message):
    frame = patients(60)
    frame["rare"] = np.where(frame.index < 2, 2, frame.event)
    with pytest.raises(InputError, match=message):
        DeepHitEstimator().cross_validate(frame, verbose=0, **arguments)
