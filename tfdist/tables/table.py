"""A table of named columns, from any source, that can say where each cell came from."""

from __future__ import annotations

import datetime
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from tfdist.errors import InputError, did_you_mean

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})
# What a spreadsheet shows where a formula has failed. #N/A is its word for a missing value.
_FORMULA_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_FULL_WIDTH_NUMBER = re.compile(r"[-+.,/0-9\uff0b-\uff19]+")
_MOST_LISTED = 20


@dataclass(frozen=True)
class Table:
    """Named columns of cells, with an index that gives each row's place in the source.

    A column holds numbers if its source typed it so, and otherwise trimmed text. Text is a pandas
    categorical, so that each distinct cell is parsed once.
    """

    source: str
    cells: pd.DataFrame
    delimiter: str = ""
    # Columns that their source marks as categories.
    categorical: frozenset[str] = frozenset()
    from_file: bool = True

    def find(self, name: object, hint: str) -> str:
        """Return the table's own spelling of a column name, or raise InputError with `hint`."""
        if (found := self.spelling(name)) is not None:
            return found
        columns = list(self.cells.columns)
        listed = ", ".join(columns[:20]) + (", ..." if len(columns) > 20 else "")
        raise InputError(
            f'{self.source} has no column "{name}".{did_you_mean(name, columns)} {hint} '
            f"The table's columns are: {listed[:500]}"
        )

    def spelling(self, name: object) -> str | None:
        if str(name) in self.cells.columns:
            return str(name)
        matches = [
            column
            for column in self.cells.columns
            if normalize_name(column) == normalize_name(str(name))
        ]
        return matches[0] if len(matches) == 1 else None

    def option(self, name: str) -> str:
        """Spell an option for an error message: "--name" for a file, "name=" for a frame."""
        return f"--{name}" if self.from_file else f"{name}="

    def is_typed(self, column: str) -> bool:
        return not isinstance(self.cells[column].dtype, pd.CategoricalDtype)

    def verbatim(self, column: str) -> pd.Categorical:
        cells = self.cells[column]
        return as_text(cells) if self.is_typed(column) else cells.array

    def text(self, column: str) -> pd.Categorical:
        """Return a column as text, with "" for every spelling of missing, and numbers in ASCII."""
        cells = self.verbatim(column)
        if errors := [cell for cell in cells.categories if _FORMULA_ERROR.fullmatch(cell)]:
            fix = f"Correct or empty the cell, or name it as missing with {self.option('na')}."
            self.refuse(column, cells.isin(errors), f"That is a formula's error. {fix}")
        return relabelled(cells.codes, list(map(_as_read, cells.categories)))

    def is_empty(self, column: str) -> np.ndarray:
        if self.is_typed(column):  # quicker than spelling every number
            return self.cells[column].isna().to_numpy()
        return self.text(column) == ""

    def map(self, column: str, function: Callable[[str], object]) -> np.ndarray:
        cells = self.text(column)
        return np.array([function(cell) for cell in cells.categories])[cells.codes]

    def refuse(self, column: str, wrong: np.ndarray, problem: str) -> None:
        """Raise InputError that names the cells which `wrong` marks, if it marks any."""
        if wrong.any():
            raise InputError(f"{self.locate(column, wrong)} {problem}")

    def locate(self, column: str, marked: np.ndarray) -> str:
        """Return a sentence that lists each distinct marked value and where it first occurs."""
        cells = self.cells[column][marked]
        text = pd.Series(as_text(cells), cells.index)
        firsts, counts = text[~text.duplicated().to_numpy()], text.value_counts()

        def content(number: int) -> str:
            cell = firsts.iloc[number]
            notes = [first_place(firsts.iloc[number:])] if number else []
            notes += [f"the first of {counts[cell]:,} such rows"] if counts[cell] > 1 else []
            shown = f'"{cell[:60]}"' if cell else "no value"
            return f"{shown} ({', '.join(notes)})" if notes else shown

        listed = ", ".join(map(content, range(min(len(firsts), _MOST_LISTED))))
        if len(firsts) > _MOST_LISTED:
            listed += f" and {len(firsts) - _MOST_LISTED:,} more values"
        verb = "holds" if firsts.iloc[0] else "has"
        return f'{self.source}, {first_place(cells)}: column "{column}" {verb} {listed}.'

    def locate_first(self, column: str, marked: np.ndarray) -> str:
        """Return `locate`'s sentence for only the first marked cell, as an example."""
        return self.locate(column, np.arange(len(marked)) == np.argmax(marked))


def from_frame(frame: Any, source: str = "The frame", from_file: bool = False) -> Table:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"Got a {type(frame).__name__}. Pass a pandas DataFrame, a row a subject.")
    if frame.empty:
        raise InputError(f"{source} has no rows of data. It needs a row a subject.")
    names = [clean(str(name)) for name in frame.columns]
    require_distinct(source, names)
    columns = dict(zip(names, (cells for _, cells in frame.items()), strict=True))
    cells = pd.DataFrame({name: as_column(cells) for name, cells in columns.items()})
    cells.index = frame.index.to_flat_index().rename("row")
    marked = [name for name, cells in columns.items() if cells.dtype == "category"]
    return Table(source, cells, categorical=frozenset(marked), from_file=from_file)


def as_column(cells: pd.Series) -> Any:
    if cells.dtype.kind == "m":
        cells = cells / pd.Timedelta(days=1)
    if cells.dtype.kind in "iu" and not cells.hasnans:
        return cells.to_numpy()  # as floats, long identifiers would lose digits
    if cells.dtype.kind == "f":
        return cells.to_numpy(np.float64, na_value=np.nan)
    return as_text(cells)


def as_text(cells: Any) -> pd.Categorical:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # lists or dicts
        codes, distinct = pd.factorize(cells.astype(str))
    labels = [clean(label(cell)) for cell in distinct]
    return relabelled(codes, [*labels, ""] if (codes < 0).any() else labels)


def label(cell: object) -> str:
    """Return a cell as text. Numbers are written so that their decimal mark is unambiguous."""
    if isinstance(cell, datetime.date):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, numbers.Integral):
        text = repr(float(cell)).removesuffix(".0")
        return f"{text}0" if len(text.partition(".")[2]) == 3 and "e" not in text else text
    return str(cell)


def first_place(cells: pd.Series) -> str:
    return f"{cells.index.name or 'row'} {cells.index[0]}"


def require_distinct(source: str, names: Iterable[str]) -> None:
    named = pd.Index([name for name in names if name])
    if named.has_duplicates:
        twice = named[named.duplicated()][0]
        raise InputError(f'{source} has two columns named "{twice}". Rename or remove one.')


def normalize_name(name: str) -> str:
    """Normalize a name's case, spacing, underscores and Unicode form, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def category_key(cell: str) -> str:
    """Normalize a category, so that "Drug", "DRUG", "drug." and full-width forms are equal."""
    return normalize_name(cell).rstrip(". \u3002") or cell


def code_key(cell: str) -> str:
    """Normalize a code as `category_key` does, and also make "1", "1.0" and "true" equal."""
    key = category_key(cell).replace("\u2212", "-")
    if number := re.fullmatch(r"(-?[0-9]+)[.,]([0-9]*?)0*", key):
        return f"{number[1]}.{number[2]}".removesuffix(".")
    return {"true": "1", "false": "0"}.get(key, key)


def clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(cell.split())


def _as_read(cell: str) -> str:
    if not cell.isascii() and _FULL_WIDTH_NUMBER.fullmatch(cell):
        return unicodedata.normalize("NFKC", cell)
    return "" if cell.casefold() in MISSING else cell


def relabelled(codes: np.ndarray, labels: list[str]) -> pd.Categorical:
    merged_codes, merged = pd.factorize(np.array(labels, dtype=object))
    return pd.Categorical.from_codes(merged_codes[codes], merged)
