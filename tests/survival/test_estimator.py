"""For either backend."""

import importlib.util
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tests.support import run_python
from tfdist.deephit_settings import Settings
from tfdist.errors import InputError, TfdistWarning
from tfdist.survival import DeepHitEstimator
from tfdist.survival._training import _share_out
from tfdist.tables.cohort import Roles, read_cohort
from tfdist.tables.encoding import learn_encoding
from tfdist.tables.table import from_frame


def subjects(rows, seed):
    """Relapse depends on age, and death on the arm."""
    rng = np.random.default_rng(seed)
    age, arm = rng.normal(60, 10, rows), rng.choice(["drug", "placebo"], rows)
    rates = np.c_[
        np.full(rows, 0.01), 0.01 * np.exp((age - 60) / 10), np.where(arm == "drug", 0.005, 0.02)
    ]
    waits = rng.exponential(1 / rates)
    ended = np.array(["censored", "relapse", "death"])[waits.argmin(axis=1)]
    marker = np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows))
    columns = {"Days": waits.min(axis=1).round(), "status": ended, "age": age, "arm": arm}
    return pd.DataFrame({**columns, "marker": marker}, index=[f"p{n}" for n in range(rows)])


TRAIN, TEST = subjects(1500, 0), subjects(500, 1)


@pytest.fixture(scope="module")
def fitted():
    roles = {"causes": {"death": "death", "relapse": ["relapse"]}, "na": {"marker": -99}}
    coded = TRAIN.fillna(-99)
    return DeepHitEstimator(max_bins=24).fit(coded, "days", "status", **roles, verbose=0)


def test_curves_are_close_to_the_true_ones(fitted):
    relapse = 0.01 * np.exp((TEST.age - 60) / 10)
    total = relapse + np.where(TEST.arm == "drug", 0.005, 0.02)
    survival = fitted.predict_survival_function(TEST, [20, 50])
    by_cause = {c: fitted.predict_cumulative_incidence(TEST, [20, 50], c) for c in fitted.causes_}
    assert list(by_cause) == ["death", "relapse"] and list(survival) == list(TEST.index)
    for time in (20, 50):
        truth = np.exp(-total * time)
        assert (survival.loc[time] - truth).abs().mean() < 0.035
        assert (by_cause["relapse"].loc[time] - relapse / total * (1 - truth)).abs().mean() < 0.035
    np.testing.assert_allclose(survival + sum(by_cause.values()), 1, atol=1e-9)
    assert np.median(np.abs(fitted.predict_median(TEST) * total / np.log(2) - 1)) < 0.15
    span = total * fitted.grid_.ends[-1]
    lost = relapse / total * (1 + np.expm1(-span) / span)
    assert fitted.predict_risk(TEST, "Relapse").corr(lost) > 0.9


def test_it_trained_on_every_device_and_stopped_early(fitted):
    assert fitted.plan_.strategy == "mirrored" and 10 < len(fitted.history_["val_loss"]) < 100


def test_scores_come_by_cause_with_intervals_on_request(fitted):
    scores = fitted.evaluate(TEST, bootstrap=8)
    assert scores.loc["c_td", "value"].mean() == pytest.approx(fitted.score(TEST))
    assert scores.loc[("c_td", "relapse"), "value"] > 0.7
    assert scores.value.between(scores.low, scores.high).all() and (scores.low < scores.high).all()
    assert scores.loc[("integrated_brier", "any"), "high"] < 0.2


def test_scores_at_horizons_are_those_of_each_subgroups_own_rows(fitted):
    site = np.where(TEST.Days < 5, "early", np.resize(["A", "a.", "A", None], len(TEST)))
    scores = fitted.evaluate(
        TEST.assign(site=site), 3, times=[30, 10], subgroups="Site"
    ).sort_index()
    assert list(scores.index.unique("subgroup")) == ["(all)", "(missing)", "A", "early"]
    assert scores.loc["early"].value.isna().all()  # nobody is followed to time 10
    alone = fitted.evaluate(TEST[np.isin(site, ["A", "a."])], times=30).sort_index()
    np.testing.assert_allclose(scores.loc["A", 30].value, alone.value, atol=1e-5)
    whole = scores.loc["(all)", 30, "relapse"]
    assert whole.value["auc"] > 0.7 and whole.value.between(whole.low, whole.high).all()
    assert whole.value[["observed_over_expected", "calibration_slope"]].between(0.75, 1.3).all()
    curve = fitted.calibration_curve(TEST, 30, "relapse")
    assert np.abs(curve.observed - curve.predicted).mean() < 0.06
    decisions = fitted.decision_curve(TEST, 30, "relapse", [0.3])
    assert decisions.net_benefit > max(decisions.treat_all, 0)
    with pytest.raises(InputError, match="in the unit of the durations"):
        fitted.evaluate(TEST[TEST.Days < 20], times=30)
    with pytest.raises(InputError, match="subgroups= takes at most 20"):
        fitted.evaluate(TEST, times=30, subgroups="age")


def test_explanations_equal_changing_the_tables_own_column(fitted):
    importance = fitted.permutation_importance(TEST, repeats=1).importance
    by_brier = importance.xs("integrated_brier", level="score")
    assert by_brier.is_monotonic_decreasing and by_brier.index[2] == ("marker", "any")
    assert (
        importance["age", "uno", "relapse"] > 0.1 > 4 * abs(importance["marker", "uno", "relapse"])
    )
    order = np.random.default_rng(fitted.seed).permutation(len(TEST))
    shuffled = TEST.assign(arm=TEST.arm.to_numpy()[order])
    change = fitted.evaluate(shuffled).value - fitted.evaluate(TEST).value
    for key, sign in {("integrated_brier", "any"): 1, ("uno", "death"): -1}.items():
        assert importance["arm", *key] == pytest.approx(sign * change[key], abs=1e-6)

    for column in ("arm", "marker"):
        dependence = fitted.partial_dependence(TEST, column.upper(), 30)
        changed = TEST.assign(**{column: dependence.index[1]})
        expected = fitted.predict_cumulative_incidence(changed, 30, "death").mean(axis=None)
        assert dependence["death"].iloc[1] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match=r'no feature "ages". Did you mean "age"'):
        fitted.partial_dependence(TEST, "ages", 30)


def test_a_subjects_rows_are_held_out_together():
    frame = TRAIN[:100].rename_axis("who").reset_index().sample(300, replace=True, random_state=0)
    roles = Roles("Days", "status", id="who", causes=["death", "relapse"])
    cohort = read_cohort(from_frame(frame), roles)
    seen, _ = _share_out(Settings(), learn_encoding(cohort.features), cohort, None)
    assert (pd.DataFrame(seen.used).groupby(frame.who.to_numpy()).nunique() == 1).all(axis=None)
    assert (seen.used.sum(axis=1) == 4).all()


def test_a_saved_estimator_predicts_the_same_in_a_new_process(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    TEST.iloc[:, ::-1].fillna(-99).to_json(tmp_path / "new.json", double_precision=15)
    printed = run_python(
        f"""
        import pandas
        from tfdist.survival import DeepHitEstimator
        loaded = DeepHitEstimator.load({str(tmp_path / "run")!r})
        new = pandas.read_json({str(tmp_path / "new.json")!r})
        print(loaded.max_bins, loaded.score(new), *loaded.predict(new)[:5])
        """
    )
    expected = [24, fitted.score(TEST), *fitted.predict(TEST)[:5]]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-4)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["model.keras", "run.json"]


def test_new_rows_may_be_odd_but_not_wrong(fitted):
    with pytest.warns(TfdistWarning, match='first "surgery" on row p0'):
        assert np.isfinite(fitted.predict(TEST.head(2).assign(arm="surgery", marker=None))).all()
    with pytest.warns(TfdistWarning, match="Columns of dates give days"):
        fitted.predict_survival_function(TEST, [fitted.grid_.ends[-1] / 365])
    with pytest.warns(TfdistWarning, match="curves stay level"):
        late = fitted.predict_survival_function(TEST, [fitted.grid_.ends[-1], 1e6]).to_numpy()
    assert (late[0] == late[1]).all() and (late[1, TEST.age < 50] > 0).all()
    in_days = fitted.predict_survival_function(TEST, pd.to_timedelta([48], "h"))
    pd.testing.assert_frame_equal(in_days, fitted.predict_survival_function(TEST, 2))
    with pytest.raises(InputError, match='no column "age"'):
        fitted.predict(TEST.drop(columns="age"))
    with pytest.raises(InputError, match="Pass one of: 'death', 'relapse'"):
        fitted.predict_cumulative_incidence(TEST)
    with pytest.raises(InputError, match='row p0: column "status" holds "moved"'):
        fitted.score(TEST.assign(status="moved"))


def test_plots_show_the_predictions_and_take_labels_literally(fitted):
    rows = TEST.head(2).set_axis(["_a", "$b^$"])
    figure = Figure()
    first, second, third, fourth = figure.subplots(4)
    drawn = fitted.plot_survival(rows, first).lines[1].get_ydata()
    np.testing.assert_array_equal(drawn, fitted.predict_survival_function(rows)["$b^$"])
    assert [text.get_text() for text in first.get_legend().texts] == list(rows.index)
    assert fitted.plot_incidence(rows, "death", second).get_ylabel().endswith("of death")
    observed = fitted.plot_calibration(TEST, 30, third).lines[0].get_ydata()
    np.testing.assert_array_equal(observed, fitted.calibration(TEST, 30)["death"].observed)
    best = fitted.plot_history(fourth).lines[-1].get_xdata()[0]
    assert best == np.argmin(fitted.history_["val_loss"]) + 1
    figure.draw_without_rendering()


def test_a_linear_table_falls_back_on_proportional_hazards_and_concordance_can_stop():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 12))
    frame = pd.DataFrame(x).assign(duration=rng.exponential(np.exp(x.sum(axis=1) / 2)), event=1)
    model = DeepHitEstimator(monitor="concordance", patience=2, members=2, strategy="single")
    state = np.random.get_state()[1].copy()
    model.fit(frame[:400], validation=frame[400:], verbose=0)
    scores = model.history_["val_concordance"]
    assert np.argmax(scores) == len(scores) - 3 and float(model.model_.linear_share.numpy()) > 0.5
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"frame": TRAIN.to_numpy()}, "Pass a pandas DataFrame"),
        (
            {},
            {"duration": "day"},
            'Did you mean "Days"? Name the column of durations with duration=',
        ),
        ({}, {"frame": TRAIN.assign(Days=-1)}, 'row p0: column "Days" holds "-1"'),
        ({}, {"frame": TRAIN.groupby("status").head(2)}, "needs at least 5"),
        ({}, {"causes": ()}, "List the causes"),
        (
            {},
            {"frame": TRAIN.reset_index(), "validation": TEST.reset_index(), "id": "index"},
            '500 subjects, such as "p0", have both training and validation rows',
        ),
        ({}, {"epochs": 3}, "Pass it to DeepHitEstimator"),
        ({}, {"validation": TEST.assign(status="censored")}, "validation rows have no event"),
        ({}, {"event": None}, "fill it with 1"),
        ({"learning_rate": "1e-3"}, {}, "Pass a number"),
        ({"members": 0}, {}, "members takes whole numbers"),
        ({"shared_units": 64}, {}, "Pass a list of widths"),
        ({"monitor": "auc"}, {}, '"loss" or "concordance"'),
    ],
)
def test_bad_input_is_refused_by_name(settings, arguments, message):
    model = DeepHitEstimator(**settings)
    with pytest.raises(InputError, match=re.escape(message)):
        roles = {"duration": "Days", "event": "status", "causes": ["death", "relapse"]}
        model.fit(**{"frame": TRAIN, **roles, **arguments})
    assert not hasattr(model, "model_")


if importlib.util.find_spec("sklearn"):

    def test_scikit_learn_can_clone_it(fitted):
        from sklearn.base import clone, is_classifier

        copy = clone(fitted).set_params(alpha=1)
        assert (copy.max_bins, copy.alpha, fitted.alpha) == (24, 1, 0.5)
        assert not hasattr(copy, "model_") and not is_classifier(copy)
