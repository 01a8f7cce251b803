"""Read a delimited text file into named columns of text, each cell knowing its line."""

from __future__ import annotations

import csv
import io
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tfdist.errors import InputError, did_you_mean, warn

MAX_BYTES = 100_000_000
MAX_COLUMNS = 5_000
HEADER_WITHIN_ROWS = 50
DELIMITERS = ",;\t|"
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})


@dataclass(frozen=True)
class Table:
    """Columns are pandas categoricals indexed by line number, so each distinct cell is parsed once.

    Cells are trimmed, and a missing one is "".
    """

    source: str
    delimiter: str
    cells: pd.DataFrame

    def find(self, name: str, hint: str) -> str:
        """The table's own spelling of a column name."""
        columns = list(self.cells.columns)
        if name in columns:
            return name
        matches = [column for column in columns if fold(column) == fold(name)]
        if len(matches) == 1:
            return matches[0]
        listed = ", ".join(columns[:20]) + (", ..." if len(columns) > 20 else "")
        raise InputError(
            f'{self.source} has no column "{name}".{did_you_mean(name, columns)} {hint} '
            f"Its columns are: {listed[:500]}"
        )

    def refuse(self, column: str, wrong: np.ndarray, problem: str) -> None:
        """Raise for the first cell that `wrong` marks, if it marks any."""
        if wrong.any():
            raise InputError(f"{self.locate(column, wrong)} {problem}")

    def locate(self, column: str, marked: np.ndarray) -> str:
        cells = self.cells[column][marked]
        content = f'holds "{cells.iloc[0][:60]}"' if cells.iloc[0] else "has no value"
        others = f" (the first of {len(cells):,} such rows)" if len(cells) > 1 else ""
        return f'{self.source}, line {cells.index[0]}: column "{column}" {content}{others}.'


def fold(name: str) -> str:
    """A name without the differences of case and spacing that people do not see as differences."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def read_table(path: Path, expected: Sequence[str]) -> Table:
    """The `expected` column names reveal the delimiter and the header's row."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. --data takes a CSV or TSV table.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Use fewer rows or columns, "
            "or load it yourself and call tfdist.fit from Python."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save or export it as "CSV UTF-8".') from None
    return parse_table(text, str(path), expected)


def parse_table(text: str, source: str, expected: Sequence[str]) -> Table:
    delimiter, header_line = _find_header(text, expected)
    rows = _rows(text, delimiter, header_line, source)
    _, header = next(rows, (0, []))
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{source} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    names = [_clean(name) for name in header]
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    body = {}
    for line, row in rows:
        if len(row) < width or "".join(row[len(names) :]).strip():
            raise InputError(
                f"{source}, line {line} has {len(row)} cells, but the header on line {header_line} "
                f"has {width}. Give each row a cell for each column, put quotes round a cell that "
                f"contains {delimiter!r}, and remove notes and totals."
            )
        body[line] = row if len(row) == len(names) else (row + [""] * len(names))[: len(names)]
    if not body:
        raise InputError(f"{source} has no rows of data. It needs a header, then a row a subject.")

    lines, grid = pd.Index(body), np.array(list(body.values()), dtype=object)
    columns: dict[str, pd.Categorical] = {}
    for index, name in enumerate(names):
        cells = _tidy_column(grid[:, index])
        if name in columns:
            raise InputError(f'{source} has two columns named "{name}". Rename or remove one.')
        if name:
            columns[name] = cells
        elif index >= width and (cells != "").any():
            raise InputError(
                f"{source}, line {lines[cells != ''][0]} has a value after the last named column. "
                f"Name that column, or put quotes round a cell that contains {delimiter!r}."
            )
        elif (cells != "").any():
            warn(f"{source}: column {index + 1} has no name in the header, and is left out.")
    return Table(source, delimiter, pd.DataFrame(columns, index=lines))


def _find_header(text: str, expected: Sequence[str]) -> tuple[str, int]:
    """The delimiter and line that give the most expected names, and then the most cells."""
    wanted = {fold(name) for name in expected}
    best, found = (0, 0), (",", 1)
    for delimiter in DELIMITERS:
        reader = csv.reader(
            io.StringIO(text[:2_000_000]), delimiter=delimiter, skipinitialspace=True
        )
        first_line = 1
        try:
            for row in itertools.islice(reader, HEADER_WITHIN_ROWS):
                names = [fold(cell) for cell in row if cell.strip()]
                score = len(wanted.intersection(names)), len(names)
                if score > best:
                    best, found = score, (delimiter, first_line)
                first_line = reader.line_num + 1
        except csv.Error:
            continue  # Under the wrong delimiter, a wide row is one cell over the module's limit.
    return found


def _rows(
    text: str, delimiter: str, first_line: int, source: str
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    lines = itertools.islice(io.StringIO(text), first_line - 1, None)
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line} cannot be read ({error}). Check the quotes in that row."
        ) from None


def _tidy_column(cells: np.ndarray) -> pd.Categorical:
    codes, distinct = pd.factorize(cells)
    cleaned = ["" if cell.casefold() in MISSING else cell for cell in map(_clean, distinct)]
    merged_codes, merged = pd.factorize(np.array(cleaned, dtype=object))
    return pd.Categorical.from_codes(merged_codes[codes], merged)


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(cell.split())
