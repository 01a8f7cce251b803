import json
import sys
from pathlib import Path

import pytest

DEEPHIT = Path(__file__).parents[2] / "configs" / "deephit.yaml"
BUILDER = """
import keras

def never(shape, dtype):
    raise AssertionError("The weights were given memory.")

def build(width):
    print("Building")
    layer = keras.layers.Dense(width, use_bias=False, kernel_initializer=never)
    model = keras.Sequential([keras.Input((None, width)), layer])
    model.compile("sgd", "mse")
    return model
"""
CONFIG = "task: model\nmodel: wide.py:build\narguments: {width: 60000}\ninput_shape: [4, 60000]\n"


@pytest.fixture
def config(write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(BUILDER, "wide.py")
    return lambda text=CONFIG: ("plan", "--config", write(text, "wide.yaml"))


@pytest.mark.parametrize("reference", ["wide.py:build", "wide:build"])
def test_a_model_of_14_gb_is_planned_without_its_memory(config, succeeds, reference):
    text = CONFIG.replace("wide.py:build", reference) + "rows: 100\nepochs: 3"
    flags = "--hardware", "kaggle-p100,A100-80GB", "--price", "A100-80GB=2", "--batch_size", 10
    small, large = json.loads(succeeds(*config(text), *flags, "--json").out)["plans"]
    assert (small["fits"], small["seconds"], large["fits"], large["steps"]) == (
        False,
        None,
        True,
        30,
    )
    assert large["memory"]["weights"] == 4 * 60000**2 and 0 < large["cost"][0] < large["cost"][1]


def test_with_no_hardware_this_machine_stands_beside_the_catalogue(config, succeeds, monkeypatch):
    monkeypatch.setenv("TFDIST_DEVICE_MEMORY", "1GB")
    table = succeeds(*config()).out
    assert all(word in table for word in ("here", "kaggle-t4x2", "8xA100-80GB", "does not fit"))


def test_a_survival_config_is_planned_on_its_training_rows(succeeds, patients, tmp_path):
    patients.to_csv(tmp_path / "p.csv", index=False)
    flags = "--data", tmp_path / "p.csv", "--split", "split", "--hardware", "kaggle-t4x2", "--json"
    (plan,) = json.loads(succeeds("plan", "--config", DEEPHIT, *flags).out)["plans"]
    # 1,200 rows in batches of 128, for 100 epochs.
    assert (plan["steps"], plan["strategy"], plan["notes"]) == (1000, "single", [])


def test_a_plan_says_that_it_is_for_one_model_of_a_study(succeeds, patients, write):
    config = write(DEEPHIT.read_text().replace("folds: null", "folds: 3"), "study.yaml")
    flags = (
        "--data",
        write(patients.drop(columns="split").to_csv(index=False)),
        "--hardware",
        "here",
    )
    assert "folds train 4 models" in succeeds("plan", "--config", config, *flags).err


@pytest.mark.parametrize(
    ("right", "wrong", "flags", "message"),
    [
        ("wide.py", "narrow.py", [], "there is no file"),
        (":build", ":biuld", [], 'Did you mean "build"'),
        (":build", "", [], '"model" must be written "file.py:function"'),
        ("model: wide.py:build", "", [], 'needs "model"'),
        ("task: model", "", [], 'Add the line "task: model"'),
        ("", "", ["--price", "1e308"], "a number from 0 to"),
        ("width", "depth", [], "unexpected keyword argument 'depth'"),
        ("[4, 60000]", "4", [], '"input_shape" must be a list'),
        ("", "", ["--hardware", "p1000"], 'no machine "p1000"'),
        ("", "", ["--price", "0,35"], "decimal point"),
        ("", "", ["--price", "$2"], "no currency"),
        ("", "", ["--data", "x.csv"], "--data does not apply"),
    ],
)
def test_a_mistake_gets_one_message(config, fails, right, wrong, flags, message):
    assert message in fails(*config(CONFIG.replace(right, wrong)), *flags)


def test_fit_refuses_a_config_with_no_data(config, fails, tmp_path):
    assert "tfdist plan" in fails("fit", *config()[1:], "--out", tmp_path / "run")
