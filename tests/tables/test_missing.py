import numpy as np
import pandas as pd
import pytest

from tests.tables.test_files import old_workbook, workbook
from tfdist.errors import InputError
from tfdist.tables.cohort import read_like
from tfdist.tables.missing import far_off_codes
from tfdist.tables.table import from_frame

pytestmark = pytest.mark.filterwarnings("error::tfdist.TfdistWarning")


@pytest.fixture
def table(patients):
    return patients.head(200).assign(duration=lambda f: f.duration * 9, marker=lambda f: f.age / 9)


def with_cells(frame, **columns):
    """Each column's cells go into the rows from 0 on, which begin on line 2."""
    changed = frame.astype(dict.fromkeys(columns, object))
    for name, cells in columns.items():
        changed.loc[: len(cells) - 1, name] = cells
    return changed


def test_one_refusal_lists_every_code_and_naming_them_equals_empty_cells(read, table):
    table.loc[9, "duration"] = 999  # real, and spared by a bare code
    codes = {"age": [-99, "[Not Available]", -99], "marker": [999, "Unknown", "999.0", "UNKNOWN"]}
    coded = with_cells(table, **codes, arm=["unknown"])
    with pytest.raises(InputError) as refusal:
        read(coded)
    age, marker, fix = str(refusal.value).splitlines()
    assert age.endswith('"-99" (the first of 2 such rows), "[Not Available]" (line 3).')
    assert '"999", "Unknown" (line 3), "999.0" (line 4), "UNKNOWN" (line 5)' in marker
    assert "--na" in fix

    found = read(coded, na=[999, "-99", "Unknown", "[not available]"])
    empty = read(with_cells(table, age=[None] * 3, marker=[None] * 4, arm=[None]))
    pd.testing.assert_frame_equal(found.features, empty.features, check_categorical=False)
    np.testing.assert_array_equal(found.durations, table.duration)
    later = from_frame(table.assign(age=-99))
    kinds = {"age": True, "arm": False}
    assert read_like(later, found.roles, found.coding, kinds).features.age.isna().all()


def test_a_code_may_be_for_one_column(read, table):
    coded = with_cells(table, age=[99], marker=[99, 99])
    features = read(coded, na=["Marker=99"]).features
    assert features.age.iloc[0] == 99 and features.marker.isna().sum() == 2
    assert read(coded, na=["marker="]).features.marker.max() == 99
    with pytest.raises(InputError, match=r'no column "markr". Did you mean "marker"'):
        read(coded, na=["markr=99"])
    with pytest.raises(InputError, match='column "duration" holds "99999"'):
        read(with_cells(table, duration=[99999]), na=[99999])


def test_a_measurement_that_is_mostly_unknown_does_not_become_categories(read, table):
    with pytest.raises(InputError, match=r'"Not done" \(the first of 150'):
        read(with_cells(table, marker=["Not done"] * 150))


@pytest.mark.parametrize(
    ("real", "added", "is_code"),
    [
        (range(20, 90), [999], True),
        (range(20, 90), [888, 9999, 997], True),
        (range(20, 90), [99] * 9, False),
        (range(20, 90), [500] * 9, False),
        (range(0, 3000, 7), [999] * 9, False),
        (range(0, 3000, 7), [-99] * 2, True),
        (range(-150, 150), [-99] * 9, False),
        (np.arange(1, 9, 0.1), [-1] * 3, True),
        (np.arange(15, 40, 0.1), [99.9] * 2, True),
        ([0, 1] * 20, [9] * 3, True),
        ([0, 1, 2] * 20, [9], False),
        ([0, 1, 2] * 20, [-1] * 20, False),
        ([1] * 40, [-1] * 40, False),
    ],
)
def test_a_code_is_told_from_a_real_number(real, added, is_code):
    marked = far_off_codes(np.array([*real, np.nan, *added], float))
    assert list(marked) == [False] * (len(real) + 1) + [is_code] * len(added)


def test_excels_na_is_missing_and_its_other_errors_are_refused(read, table, tmp_path):
    def save_old(error):
        book = old_workbook(table, tmp_path / "a.xls")
        book.get_sheet(0).row(2).set_cell_error(2, error)
        book.save(tmp_path / "a.xls")
        return tmp_path / "a.xls"

    def cells(error):
        return with_cells(table, age=[60, error])

    for save in (cells, save_old, lambda error: workbook(cells(error), tmp_path / "a.xlsx")):
        not_available = "#N/A!" if save is save_old else "#N/A"  # as xlwt spells it
        assert list(np.flatnonzero(read(save(not_available)).features.age.isna())) == [1]
        with pytest.raises(InputError, match=r'"age" holds "#DIV/0!"\. That is a formula'):
            read(save("#DIV/0!"))
        assert read(save("#DIV/0!"), na=["#DIV/0!"]).features.age.isna().sum() == 1
