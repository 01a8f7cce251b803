"""Read a table from delimited text, an Excel workbook or a Parquet file, by its extension."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from bs4.dammit import UnicodeDammit

from tfdist.errors import InputError
from tfdist.tables.delimited import parse_table
from tfdist.tables.layout import HEADER_WITHIN_ROWS, from_rows, header_score, require_narrow
from tfdist.tables.table import Table, from_frame, label

MAX_BYTES = 100_000_000
MAX_PARQUET_CELLS = 100_000_000
_SMALLER = "Use fewer rows or columns, or load it yourself and pass it to DeepHitEstimator."


def read_table(path: Path, expected: Sequence[str], sheet: str | None = None) -> Table:
    """Read a table, using the `expected` column names to find its delimiter, sheet and header."""
    if not path.is_file():
        raise InputError(
            f"There is no file {path}. --data takes a CSV, TSV, Excel or Parquet file."
        )
    _require_small(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm", ".xls"):
        return _read_workbook(path, expected, sheet)
    if sheet is not None:
        raise InputError(
            f"{path} is not an Excel workbook, so it has no sheets. Leave out --sheet."
        )
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path)
    # The encodings that Excel saves: UTF-16 by its byte-order mark, else the first that fits.
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path} is not a text file: line {line} has a NUL character. Export it as "
            '"CSV UTF-8"; or, if it is an Excel or Parquet file, end its name in .xlsx or .parquet.'
        )
    return parse_table(text, str(path), expected)


def _read_workbook(path: Path, expected: Sequence[str], wanted: str | None) -> Table:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _require_small(path, sum(part.file_size for part in archive.filelist), " unpacked")
        with pd.ExcelFile(path) as book:
            name, header = _find_sheet(book, path, expected, wanted)
            rows = _sheet_rows(book, name)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{path} cannot be read here. {error}") from None
    except Exception as error:  # each reader has errors of its own
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again, with no password."
        ) from None
    numbered = enumerate(rows[header:], header + 1)
    filled = ((number, row) for number, row in numbered if "".join(row).strip())
    return from_rows(filled, f'{path}, sheet "{name}"')


def _find_sheet(
    book: pd.ExcelFile, path: Path, expected: Sequence[str], wanted: str | None
) -> tuple[str, int]:
    """Return the name of the sheet to read, and the index of its header row."""
    found = {}
    for name in book.sheet_names:
        if wanted is None or name.casefold() == wanted.casefold():
            top = _sheet_rows(book, name, HEADER_WITHIN_ROWS)
            scores = [header_score(row, expected) for row in top] or [(0, 0)]
            found[name] = max(scores)[0], scores.index(max(scores))
    most = max((count for count, _ in found.values()), default=0)
    best = [name for name, (count, _) in found.items() if count == most]
    if not best or (most and len(best) > 1):
        cause = "has these columns on several sheets" if best else f'has no sheet "{wanted}"'
        raise InputError(
            f"{path} {cause}. Name one with --sheet: {', '.join(best or book.sheet_names)}."
        )
    return best[0], found[best[0]][1]


def _sheet_rows(book: pd.ExcelFile, name: str, count: int | None = None) -> list[list[str]]:
    sheet = book.parse(name, header=None, dtype=object, na_filter=False, nrows=count)
    cells = sheet.to_numpy(copy=True)
    # With no filter, NaN stands only for a formula's error. pandas does not say for which.
    if (failed := pd.isna(cells)).any():
        cells[failed] = _error_texts(book, name, np.argwhere(failed).tolist())
    return [list(map(label, row)) for row in cells.tolist()]


def _error_texts(book: pd.ExcelFile, name: str, places: list[list[int]]) -> list[str]:
    """Return the error that the spreadsheet shows at each (row, column), such as #DIV/0!."""
    if book.engine == "xlrd":
        from xlrd import error_text_from_code

        sheet = book.book.sheet_by_name(name)
        return [error_text_from_code[sheet.cell_value(*place)] for place in places]
    rows = list(book.book[name].iter_rows(max_row=places[-1][0] + 1, values_only=True))
    return [rows[row][column] for row, column in places]


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            require_narrow(str(path), file.metadata.num_columns)
            if file.metadata.num_rows * file.metadata.num_columns > MAX_PARQUET_CELLS:
                raise InputError(
                    f"{path} is over the limit of {MAX_PARQUET_CELLS:,} cells. {_SMALLER}"
                )
            frame = file.read().to_pandas(integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Export it again.") from None
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    frame.index = np.arange(1, len(frame) + 1)
    return from_frame(frame.dropna(how="all"), str(path), from_file=True)


def _require_small(path: Path, size: int, how: str = "") -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB{how}. {_SMALLER}")
