import json

import numpy as np
import pandas as pd
import pytest

from tfdist.errors import InputError, TfdistWarning
from tfdist.tables.encoding import encode, from_json, learn_encoding, to_json


def frame(**columns):
    is_text = {name: "category" for name, cells in columns.items() if isinstance(cells[0], str)}
    return pd.DataFrame(columns).astype(is_text)


def test_new_rows_are_encoded_by_the_saved_training_statistics():
    learnt = learn_encoding(frame(dose=[0, 4, np.nan, 2], arm=["b", "a", "", "a"]))
    features = from_json(json.loads(json.dumps(to_json(learnt))))
    with pytest.warns(TfdistWarning, match="far outside"):
        x = encode(features, frame(dose=[np.nan, 4, 1e9], arm=["", "B", "a"]))
    np.testing.assert_allclose(x, [[1, 0, 0, 0, 1], [0, 0, 1, 2**0.5, 0], [0, 1, 0, 5, 0]])


def test_an_unseen_category_warns_and_sets_no_column():
    features = learn_encoding(frame(arm=["a", "b"]))
    with pytest.warns(TfdistWarning, match='"arm" .* first "c" on row 1'):
        np.testing.assert_array_equal(encode(features, frame(arm=["a", "c"])), [[1, 0], [0, 0]])


def test_a_skewed_number_keeps_its_order_and_spreads_its_crowded_end():
    values = np.sort(np.random.default_rng(0).lognormal(0, 2, 500))
    features = from_json(json.loads(json.dumps(to_json(learn_encoding(frame(dose=values))))))
    (x,) = encode(features, frame(dose=values)).T
    assert (np.diff(x) >= 0).all() and x.std() == pytest.approx(1, abs=1e-3)
    assert x[250] - x[0] > 0.5 > 5 * (values[250] - values[0]) / values.std()


def test_a_code_is_the_same_category_with_or_without_decimals():
    features = learn_encoding(frame(stage=["1", "10", "2.5"]))
    np.testing.assert_array_equal(
        encode(features, frame(stage=["1.0", "10,00", "2,50"])), np.eye(3)
    )


@pytest.mark.parametrize(("dose", "message"), [(np.nan, "is empty in 1 of 1"), (900, "its unit")])
def test_numbers_unlike_those_of_training_are_warned_of(dose, message):
    with pytest.warns(TfdistWarning, match=message):
        encode(learn_encoding(frame(dose=[1.0, 2.0, 3.0])), frame(dose=[dose]))


def test_each_row_far_outside_training_is_named():
    features = learn_encoding(frame(age=np.arange(40.0, 81)))
    ages = [60, 21915, 95, 25, 0.6, *[60] * 50]
    with pytest.warns(TfdistWarning, match=r"40 to 80, in 2 of 55 rows: row 1 \(21915\), row 4 "):
        encode(features, frame(age=ages))
    skewed = learn_encoding(frame(nodes=[1.0] * 30 + [2, 3, 5, 30]))
    with pytest.warns(TfdistWarning, match=r"in 1 of 2 rows: row 1 \(999\)"):
        encode(skewed, frame(nodes=[51.0, 999]))


@pytest.mark.filterwarnings("error")
def test_every_spelling_of_a_category_is_one_category():
    clean = frame(arm=["Drug", "placebo", "Drug B"] * 4)
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "Drug")
    typed = frame(arm=[*clean.arm[:6], "DRUG", "Placebo.", "drug b.", wide, "PLACEBO", "Drug_B"])
    features = learn_encoding(typed)
    assert features == learn_encoding(clean)
    np.testing.assert_array_equal(encode(features, typed), encode(features, clean))


def test_genotypes_that_differ_in_case_stay_apart():
    rows = frame(genotype=["AA", "Aa", "aa"])
    with pytest.warns(TfdistWarning, match="letter case"):
        np.testing.assert_array_equal(encode(learn_encoding(rows), rows), np.eye(3))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1.0] * 30, "the same"),
        ([np.nan] * 30, "the same"),
        ([f"P{n}" for n in range(30)], "30 diff"),
    ],
)
def test_a_useless_column_is_left_out_aloud(cells, message):
    with pytest.warns(TfdistWarning, match=message), pytest.raises(InputError, match="no feature"):
        learn_encoding(frame(column=cells))
