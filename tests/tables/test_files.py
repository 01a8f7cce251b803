import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt

from tfdist.errors import InputError
from tfdist.tables import files


def workbook(frame, path, sheets=("data",)):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the trial"])
    for sheet in map(book.create_sheet, sheets):
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        for row in [["Trial 7"], [], [None, *frame.columns], *([None, *r] for r in rows)]:
            sheet.append(row)
        sheet.insert_rows(6)
    book.save(path)
    return path


def old_workbook(frame, path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("data", cell_overwrite_ok=True)
    for place, cell in np.ndenumerate(np.array([frame.columns, *frame.to_numpy()], object)):
        sheet.write(*place, "NA" if pd.isna(cell) else cell)
    book.save(path)
    return book


def parquet(frame, path):
    frame.astype({"arm": "category", "event": "Int64"}).set_index("age").to_parquet(path)


@pytest.mark.parametrize(
    ("save", "name"), [(workbook, "a.XLSX"), (old_workbook, "a.xls"), (parquet, "a.parquet")]
)
def test_every_format_gives_what_csv_gives(read, patients, tmp_path, save, name):
    table = patients.head(200).assign(marker=lambda f: (f.marker / 1000).round(3))
    save(table, tmp_path / name)
    found, expected = read(tmp_path / name), read(table)
    for part in ("durations", "events", "parts"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))
    for column, cells in expected.features.items():
        np.testing.assert_equal(list(found.features[column]), list(cells))


def test_a_number_in_a_workbook_is_never_read_as_thousands(read, patients, tmp_path):
    table = patients.head(50).assign(duration=range(50), age=1.234).drop(columns="marker")
    path = workbook(table, tmp_path / "a.xlsx")
    assert read(path).features.age.iloc[0] == 1.234
    with pytest.raises(InputError, match='column "age" holds'):
        read(path, decimal=",")


def test_a_formula_error_and_several_fitting_sheets_are_refused(read, patients, tmp_path):
    table = patients.head(50).copy()
    path = workbook(table, tmp_path / "a.xlsx", ("2019", "2020"))
    with pytest.raises(InputError, match="--sheet: 2019, 2020"):
        read(path)
    assert len(read(path, sheet="2020").events) == 50
    table.loc[0, "arm"] = "#REF!"
    with pytest.raises(InputError, match=r'sheet "data", row 4: column "arm" .* formula.s error'):
        read(workbook(table, path))


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls", "a.parquet"])
def test_a_file_that_is_not_what_its_name_says_is_refused(read, write, name):
    with pytest.raises(InputError, match="cannot be read as"):
        read(write("duration,event\n1,1\n", name))


def test_limits_apply_to_what_a_file_unpacks_to(read, patients, tmp_path, monkeypatch):
    path = workbook(patients.head(300), tmp_path / "a.xlsx")
    parquet(patients, tmp_path / "a.parquet")
    monkeypatch.setattr(files, "MAX_PARQUET_CELLS", 1000)
    with pytest.raises(InputError, match="1,000 cells"):
        read(tmp_path / "a.parquet")
    monkeypatch.setattr(files, "MAX_BYTES", path.stat().st_size)
    with pytest.raises(InputError, match="unpacked"):
        read(path)
