import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import openpyxl
import pandas as pd
import pytest
from lifelines import CoxPHFitter

from tfdist.cli import main
from tfdist.cli._config import SurvivalConfig
from tfdist.cli._run_checkpoints import checkpoints_for
from tfdist.survival import DeepHitEstimator, concordance_td, integrated_brier_score

DEEPHIT = Path(__file__).parents[2] / "configs" / "deephit.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory, patients):
    folder = tmp_path_factory.mktemp("survival")
    patients.to_csv(folder / "patients.csv", index=False)
    flags = {"config": DEEPHIT, "data": folder / "patients.csv", "split": "split"}
    flags |= {"strategy": "single", "seed": 3, "out": folder / "run"}
    assert main(["fit", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    return folder / "run"


@pytest.fixture
def predict(run, succeeds, write, tmp_path):
    def predict(text, *flags, run=run):
        succeeds(
            "predict", "--run", run, "--data", write(text), "--out", tmp_path / "p.csv", *flags
        )
        return pd.read_csv(tmp_path / "p.csv")

    return predict


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved(run, name):
    return json.loads((run / name).read_text())


def test_the_default_config_trains_on_real_patients_on_two_devices(tmp_path):
    command = [sys.executable, "-m", "tfdist", "fit", "--config", DEEPHIT, "--out", "runs/demo"]
    done = subprocess.run(
        [*command, "--cpu_devices=2"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    metrics = saved(tmp_path / "runs/demo", "metrics.json")
    assert metrics["c_td"][0] > 0.6 and metrics["integrated_brier"] < 0.22
    assert "mirrored" in metrics["plan"] and metrics["plan"] in done.stdout + done.stderr
    assert f"Test concordance (c_td): {metrics['c_td'][0]:.3f}" in done.stdout
    assert len((done.stdout + done.stderr).splitlines()) < 60


def test_reported_scores_are_those_of_the_predictions_for_the_test_rows(run, predict, patients):
    test = patients[patients.split == "test"]
    times = np.union1d(test.duration, np.linspace(test.duration.min(), test.duration.max(), 100))
    curves = predict(test.to_csv(index=False), "--times", ",".join(map(str, times)))
    metrics = saved(run, "metrics.json")
    assert list(curves.row) == list(range(1, len(test) + 1))
    brier = integrated_brier_score(test.duration, test.event, curves.filter(like="survival"), times)
    assert metrics["integrated_brier"] == pytest.approx(brier, abs=1e-6)
    for cause, reported in zip((1, 2), metrics["c_td"], strict=True):
        free = 1 - curves.filter(like=f"incidence_{cause}")
        expected = concordance_td(test.duration, test.event == cause, free, times)
        assert reported == pytest.approx(expected, abs=2e-4) and reported > 0.65


def test_only_training_rows_shape_the_encoding_and_the_grid(run, patients):
    train, manifest = patients[patients.split == "train"], saved(run, "run.json")
    age, _, marker = manifest["features"]
    assert age["mean"] == pytest.approx(train.age.mean())
    assert marker["median"] == pytest.approx(train.marker.median())
    assert set(manifest["bin_ends"]) <= set(train.duration)


@pytest.mark.beyond_core
def test_the_resolved_config_repeats_the_run_and_json_is_all_of_stdout(run, succeeds, tmp_path):
    again = shutil.copytree(run, tmp_path / "again")
    (again / "notes.txt").write_text("mine")
    (again / "metrics.json").write_text("stale")
    output = succeeds("fit", "--config", again / "config.yaml", "--out", again, "--json")
    assert json.loads(output.out) == {**saved(run, "metrics.json"), "out": str(again)}
    assert saved(again, "metrics.json") == saved(run, "metrics.json")
    assert saved(run, "metrics.json")["plan"] in output.err
    assert contents(again).keys() == {"notes.txt", *contents(run)}


def test_a_failed_run_leaves_the_old_one_whole(run, fails, write, tmp_path):
    old = shutil.copytree(run, tmp_path / "old")
    config = (run / "config.yaml").read_text().replace("rate: 0.005", "rate: 1e30")
    assert "nothing was saved" in fails("fit", "--config", write(config, "c.yaml"), "--out", old)
    assert contents(old) == contents(run)


@pytest.mark.beyond_core
def test_a_run_that_was_cut_off_resumes_to_the_same_scores(run, succeeds, monkeypatch, tmp_path):
    command = ["fit", "--config", run / "config.yaml", "--out", tmp_path]

    def interrupt(self, epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(keras.callbacks.TerminateOnNaN, "on_epoch_end", interrupt)
        assert main(list(map(str, command))) == 130
    assert "starts from the beginning" in succeeds(*command, "--epochs=1").err
    assert "resuming from" in succeeds(*command).out
    assert saved(tmp_path, "metrics.json") == saved(run, "metrics.json")
    assert contents(tmp_path).keys() == contents(run).keys()


def test_predictions_ignore_how_the_table_is_laid_out(predict, patients):
    clean = predict(patients.head(20).to_csv(index=False))
    other = (
        patients.head(20)[["marker", "arm", "age"]].rename(columns=str.upper).assign(note="=1+1")
    )
    text = "New patients\n\n" + other.to_csv(index=False, sep=";", decimal=",")
    pd.testing.assert_frame_equal(predict(text), clean)
    total = sum(clean.filter(like=name).to_numpy() for name in ("survival", "ence_1", "ence_2"))
    np.testing.assert_allclose(total, 1, atol=2e-6)


def test_a_table_with_names_dates_and_hostile_text_goes_through(patients, succeeds, tmp_path):
    start, cause = pd.Timestamp("2015-01-01"), "<script>$x^$"
    table = patients.head(400).assign(
        seen=start,
        left=lambda f: start + pd.to_timedelta(f.duration.round(), "D"),
        event=lambda f: np.array(["fine", cause, "=death"])[f.event],
        who=["=1+1", "007", "NA", "-5", "a;@b", *(f"p{n // 2}" for n in range(395))],
        age=lambda f: f.age.where(f.index % 9 > 0, 999),
        copy=lambda f: f.duration,
        arm=lambda f: f.arm.replace("drug", "<i>$x^$"),
    )
    table.rename(columns={"who": "+who", "copy": "<b>"}).to_excel(tmp_path / "t.xlsx", index=False)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(tmp_path / "t.xlsx")
    flags = "--start=seen --end=left --censored=fine --id=+who --drop=duration --drop=marker"
    flags += " --times=20 --subgroups=arm"
    data, out = ("--data", tmp_path / "t.xlsx"), tmp_path / "run"
    more = (
        f"--causes={cause},=death",
        "--na=999",
        "--epochs=2",
        "--bootstrap=4",
        "--strategy=single",
    )
    printed = succeeds("fit", "--config", DEEPHIT, *data, *flags.split(), *more, "--out", out).out
    assert "400 rows of 203 subjects; censored: fine (" in printed
    assert [each["name"] for each in saved(out, "run.json")["features"]] == ["<b>", "age", "arm"]

    page, metrics = (out / "report.html").read_text(), saved(out, "metrics.json")
    assert "<script>" not in page and "&lt;b&gt;&quot; may give the outcome away" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 13 and "<i>" not in page
    at = metrics["horizons"]
    assert [each["subgroup"] for each in at[::2]] == ["(all)", "<i>$x^$", "placebo"]
    assert at[0]["rows"] == metrics["rows"]["test"] == at[2]["rows"] + at[4]["rows"]
    for entry in (at[0], at[5], metrics["cox"]["horizons"][1]):
        assert f"<td>{entry['brier']:.3f} <small>({entry['intervals']['brier'][0]:.3f} to" in page
    assert f"cause {cause}: AUC {at[0]['auc']:.3f}" in printed
    for scores in (metrics, metrics["cox"]):
        low, high = scores["intervals"]["integrated_brier"]
        assert f"{scores['c_td'][1]:.3f}" in page and f"({low:.3f} to {high:.3f})" in page

    more = "--times=9", "--summary", "--out", tmp_path / "p.csv"
    assert '"age"' not in succeeds("predict", "--run", out, *data, *more).err  # 999 is missing
    found = pd.read_csv(tmp_path / "p.csv", dtype=str, keep_default_na=False)
    assert list(found["'+who"][:5]) == ["'=1+1", "007", "NA", "-5", "a;'@b"]
    expected = DeepHitEstimator.load(out).predict_cumulative_incidence(
        table.rename(columns={"copy": "<b>"}), 9, cause
    )
    np.testing.assert_allclose(
        found[f"incidence_{cause}_at_9"].astype(float), expected.loc[9], atol=1e-6
    )
    assert list(found)[:4] == ["row", "'+who", "median_time", "risk"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--times=9000", "followed only to"),
        ("--times=1y", "must list numbers"),
        ("--times=0", "above 0"),
        ("--subgroups=horTh", "Pass --times too"),
    ],
)
def test_wrong_horizons_are_refused_before_training(fails, tmp_path, flag, message):
    assert message in fails("fit", "--config", DEEPHIT, flag, "--out", tmp_path)


def test_the_cox_baseline_is_lifelines_own_model(run, patients):
    rows = patients.assign(arm=patients.arm == "drug", event=patients.event == 1)
    train, test = (
        rows[rows.split == part][["duration", "event", "age", "arm"]] for part in ("train", "test")
    )
    expected = CoxPHFitter().fit(train, "duration", "event").score(test, "concordance_index")
    assert saved(run, "metrics.json")["cox"]["c_td"][0] == pytest.approx(expected, abs=0.02)


def test_a_report_of_the_users_own_is_kept(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "report.html").write_text("mine")
    DeepHitEstimator.load(copy).save(copy)
    assert contents(copy).keys() == {"model.keras", "run.json", "report.html"}
    assert (copy / "report.html").read_text() == "mine"


def test_predict_names_far_off_rows_and_takes_more_missing_codes(run, succeeds, write, tmp_path):
    table = write("age,arm,marker\n60,drug,n.d.\n21915,drug,5\n60,drug,\n")
    out = tmp_path / "p.csv"
    output = succeeds("predict", "--run", run, "--data", table, "--na=n.d.", "--out", out)
    assert "in 1 of 3 rows: line 3 (21915)" in output.err
    first, _, third = pd.read_csv(out, index_col="row").to_numpy()
    np.testing.assert_allclose(first, third, atol=2e-6)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_folder_of_an_older_format_still_predicts_the_same(predict, version):
    folder = Path(__file__).with_name(f"run_format_{version}")
    curves = predict((folder / "rows.csv").read_text(), "--times=10,50", run=folder)
    pd.testing.assert_frame_equal(curves, pd.read_csv(folder / "expected.csv"), atol=1e-5)
    loaded = DeepHitEstimator.load(folder).predict_survival_function(
        pd.read_csv(folder / "rows.csv"), 10
    )
    np.testing.assert_allclose(loaded.loc[10], curves.survival_at_10, atol=1e-5)


@pytest.mark.parametrize(
    ("table", "out", "message"),
    [
        ("age,arm\n60,drug\n", "p.csv", 'no column "marker"'),
        ("age,arm,marker\nold,drug,1\n", "p.csv", 'line 2: column "age" holds "old"'),
        ("age,arm,marker\n60,drug,1\n", "table.csv", "would overwrite an input"),
        ("age,arm,marker\n60,drug,1\n", ".", "is not a file"),
    ],
)
def test_predict_refuses_by_name(run, fails, write, tmp_path, table, out, message):
    assert message in fails(
        "predict", "--run", run, "--data", write(table), "--out", tmp_path / out
    )
    assert contents(tmp_path) == {"table.csv": table.encode()}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", '{"format_version": 4, "task": "survival"}', "Upgrade tfdist"),
        ("run.json", '{"format_version": 1, "task": "survival"}', "run.json is damaged"),
        ("run.json", "{", "run.json is damaged"),
        ("model.keras", "cut short", "model.keras is damaged"),
    ],
)
def test_a_newer_or_damaged_run_is_refused(run, fails, tmp_path, name, text, message):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / name).write_text(text)
    data = run.parent / "patients.csv"
    assert message in fails("predict", "--run", copy, "--data", data, "--out", tmp_path / "p.csv")


@pytest.mark.beyond_core
def test_folds_give_intervals_and_a_model_of_all_rows(patients, succeeds, fails, tmp_path):
    rows = patients[:400].drop(columns="split")
    rows.loc[0, "duration"] = 0
    rows.assign(seen=rows.duration * (rows.index % 2) / 4, w=1 + rows.index % 3).to_csv(
        tmp_path / "t.csv", index=False
    )
    command = ["fit", "--config=deephit", "--data", tmp_path / "t.csv", "--out", tmp_path / "run"]
    command += ["--folds=2", "--epochs=5", "--entry=seen", "--weights=w", "--times=20"]
    assert "Leave out --split and --bootstrap" in fails(*command, "--bootstrap=10")
    printed = succeeds(*command, "--subgroups=arm").out
    metrics = saved(tmp_path / "run", "metrics.json")
    assert metrics["rows"] == {"all": 400} and len(metrics["difference"]["horizons"]) == 6
    gaps = np.subtract(metrics["uno"], metrics["cox"]["uno"])
    np.testing.assert_allclose(metrics["difference"]["uno"], gaps)
    low, high = metrics["difference"]["intervals"]["uno"][0]
    assert f"{gaps[0]:.3f} (95% interval {low:.3f} to {high:.3f})" in printed
    assert "by 2-fold cross-validation" in (tmp_path / "run/report.html").read_text()
    assert not list((tmp_path / "run").glob("checkpoints*"))
    assert (
        len(DeepHitEstimator.load(tmp_path / "run").predict(rows[["age", "arm", "marker"]])) == 400
    )


def test_a_run_that_version_0_1_left_unfinished_finds_its_checkpoints():
    assert checkpoints_for(Path("run"), SurvivalConfig()).name == "checkpoints-54672a85"
