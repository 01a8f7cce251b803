import numpy as np
import pandas as pd
import pytest

from tfdist.errors import InputError, TfdistWarning
from tfdist.tables import files
from tfdist.tables.cohort import read_features


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def with_cell(frame, column, value):
    """Row 3 is on line 5 of the file."""
    changed = frame.astype({column: object})
    changed.loc[3, column] = value
    return changed


SAVED_AS = {
    "clean": csv,
    "tabs": lambda f: csv(f, sep="\t"),
    "semicolons and decimal commas": lambda f: csv(f, sep=";", decimal=","),
    "commas and quoted decimal commas": lambda f: csv(f, decimal=","),
    "thousands separators": lambda f: csv(f, float_format="{:,.2f}".format),
    "byte-order mark and CRLF": lambda f: "\ufeff" + csv(f, lineterminator="\r\n"),
    "title": lambda f: 'Trial 7: duration, event\n"Export" of today,,,,,\n\n' + csv(f),
    "empty rows": lambda f: csv(f).replace("val\n", "val\n\n,,,,,\n"),
    "padding": lambda f: csv(f).replace(",", " , "),
    "capitals": lambda f: csv(f.rename(columns=str.upper)).replace("train", "Train"),
    "trailing delimiters": lambda f: csv(f, lineterminator=",\n"),
    "reordered": lambda f: csv(f.iloc[:, ::-1]),
    "full-width digits": lambda f: csv(f).translate({c: c + 0xFEE0 for c in b".0123456789"}),
    "NA": lambda f: csv(f, na_rep="NA"),
    "dashes": lambda f: csv(f, na_rep="-"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(read, patients, form):
    cohort = read(SAVED_AS[form](patients))
    np.testing.assert_array_equal(cohort.durations, patients.duration)
    np.testing.assert_array_equal(cohort.events, patients.event)
    np.testing.assert_array_equal(cohort.parts, patients.split.replace("val", "validation"))
    features = cohort.features.rename(columns=str.lower)
    assert sorted(features) == ["age", "arm", "marker"]
    np.testing.assert_array_equal(features[["age", "marker"]], patients[["age", "marker"]])
    assert list(features.arm) == list(patients.arm)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("duration", -1, 'line 5: column "duration" holds "-1"'),
        ("duration", "", 'line 5: column "duration" has no value'),
        ("duration", "2020-01-02", 'line 5: column "duration" holds "2020-01-02"'),
        ("event", "", 'line 5: column "event" has no value'),
        ("event", 0.5, 'line 5: column "event" holds "0.5"'),
        ("event", 9, "line 5: .* No row has cause 3"),
        ("age", "old", 'line 5: column "age" holds "old".* --categorical'),
        ("age", "inf", 'line 5: column "age" holds "inf"'),
        ("age", "1e999", 'line 5: column "age" holds "1e999"'),
        ("age", "61,5", "line 5: .* one decimal mark"),
        ("split", "holdout", 'line 5: column "split" holds "holdout"'),
    ],
)
def test_a_wrong_cell_is_refused_by_column_and_line(read, patients, column, value, message):
    with pytest.raises(InputError, match=message):
        read(with_cell(patients, column, value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.assign(event=0), "no events"),
        (lambda f: f.assign(event=(f.event > 0) + 1), "holds 1, 2 and no 0"),
        (lambda f: f.assign(event="dead"), 'holds "dead"'),
        (lambda f: f.assign(age="12%"), 'holds "12%"'),
        (
            lambda f: f.rename(columns={"event": "events"}),
            'no column "event". Did you mean "events"',
        ),
        (lambda f: f.rename(columns={"arm": "age"}), 'two columns named "age"'),
        (lambda f: f.replace("test", "train"), "no event among its 0 test rows"),
        (lambda f: f[(f.event != 2) | (f.split != "train")], "no train row with cause 2"),
        (lambda f: csv(f) + "Total,3\n", "line 2002 has 2 cells"),
        (lambda f: csv(f) + "1,1,60,5,drug,3,train\n", "line 2002 has 7 cells"),
        (lambda f: csv(f).replace("drug", '"drug', 1), "Check the quotes"),
        (lambda f: csv(f.head(9)) + csv(f.assign(more=1)), "line 11 has 7 cells"),
        (lambda f: f.head(0), "no rows"),
        (lambda f: "", "no rows"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(read, patients, change, message):
    with pytest.raises(InputError, match=message):
        read(change(patients))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_each_encoding_that_excel_saves_is_read(read, patients, encoding, line_end):
    table = patients.head(60).assign(arm=np.resize(["Besançon", "½ µg", "€5 fee"], 60))
    text = csv(table, sep="\t", lineterminator=line_end)
    assert list(read(text, encoding=encoding).features.arm) == list(table.arm)


def test_a_binary_or_too_large_a_file_is_refused(read, patients, monkeypatch, tmp_path):
    patients.to_parquet(tmp_path / "binary.csv")
    with pytest.raises(InputError, match=r"not a text file.*CSV UTF-8"):
        read(tmp_path / "binary.csv")
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(patients)


@pytest.mark.parametrize(("cell", "other_mark"), [("1,500", "."), ("1.500", ",")])
def test_a_number_that_reads_two_ways_needs_the_decimal_mark(write, cell, other_mark):
    table = files.read_table(write(f"dose;age\n{cell};60\n"), ["dose"])
    with pytest.raises(InputError, match=r"line 2: .* --decimal"):
        read_features(table, {"dose": True, "age": True}, None)
    assert read_features(table, {"dose": True}, cell[1]).dose.item() == 1.5
    assert read_features(table, {"dose": True}, other_mark).dose.item() == 1500


def test_a_new_row_with_no_feature_is_named(write):
    table = files.read_table(write("dose,arm\n-,\n5,a\n,b\n"), ["dose"])
    with pytest.warns(TfdistWarning, match="no feature at all in 1 of its rows, first on line 2"):
        read_features(table, {"dose": True, "arm": False}, None)


def test_an_identifier_and_dropped_columns_are_no_features(read, patients):
    table = patients.assign(number=range(len(patients)), note="<5")
    assert list(read(table, id="Number", drop=["NOTE", "age"]).features) == ["arm", "marker"]
    with pytest.raises(InputError, match=r'no column "notes".* --drop'):
        read(table, drop=["notes"])


def test_minus_is_a_category_among_texts(read, patients):
    receptor = np.resize(["+", "-", ""], len(patients))
    assert list(read(patients.assign(receptor=receptor)).features.receptor) == list(receptor)


def test_codes_are_categories_on_request(read, patients):
    stage = np.resize(["1", "2", "3a"], len(patients))
    assert list(read(patients.assign(stage=stage), categorical=["Stage"]).features.stage) == list(
        stage
    )


def test_a_saved_index_and_an_unused_split_are_left_out_aloud(read, patients):
    with pytest.warns(TfdistWarning) as warnings:
        cohort = read(patients.to_csv(), split=None)
    assert list(cohort.features) == ["age", "arm", "marker"]
    assert "column 1 has no name" in str(warnings[0].message)
    assert '--split "split"' in str(warnings[1].message)


def test_the_seed_decides_a_split_that_keeps_each_outcome_in_proportion(read, patients):
    table = patients.drop(columns="split")
    first, again, other = (read(table, split=None, seed=seed).parts for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    shares = pd.crosstab(patients.event, first, normalize="index")
    np.testing.assert_allclose(
        shares[["train", "validation", "test"]], [[0.64, 0.16, 0.2]] * 3, atol=0.01
    )


def test_missing_validation_rows_come_out_of_the_training_rows(read, patients):
    parts = read(patients.replace("val", "train")).parts
    np.testing.assert_array_equal(parts == "test", patients.split == "test")
    assert (parts == "validation").sum() == pytest.approx(320, abs=2)
