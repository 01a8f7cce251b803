"""Read a table's cells as numbers, with one decimal mark for the whole table."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tfdist.errors import InputError
from tfdist.tables.missing import far_off_codes, has_no_codes
from tfdist.tables.table import Table


def _number_pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '\u2019][0-9]{{3}})+)"
    return re.compile(
        rf"[-+\u2212]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("\u2212", "-", ", '\u2019"),
    ",": str.maketrans("\u2212,", "-.", ". '\u2019"),
}
# Among numbers these stand for a missing value. Among texts "-" is often the opposite of "+".
_NO_NUMBER = ("", ".", "?", "-", "\u2013", "\u2014")
_MANY_NUMBERS, _FEW_WORDS, _MOST_COLUMNS_LISTED = 10, 5, 20
# Wider than a number: 12%, $5, <0.1 and (3) are meant as numbers too, and must not turn into
# categories unnoticed.
_MEANT_AS_NUMBER = re.compile(
    r"[-+\u2212<>=~'($€£¥ ]*[.,]?[0-9][0-9.,'\u2019 ]*(?:[eE][-+]?[0-9]+)?[-%$€£¥) ]*"
)


def holds_numbers(table: Table, column: str) -> bool:
    """Return whether half the filled cells look like numbers, or all but a few distinct ones."""
    if table.is_typed(column):
        return True
    cells = table.text(column)
    is_number = np.array([bool(_MEANT_AS_NUMBER.fullmatch(cell)) for cell in cells.categories])
    is_word = ~is_number & ~cells.categories.isin(_NO_NUMBER)
    if is_number.sum() >= _MANY_NUMBERS and is_word.sum() <= _FEW_WORDS:
        return True  # a measurement that is mostly "Unknown"
    return bool(is_number[cells.codes].sum() >= is_word[cells.codes].sum())


def decimal_mark(table: Table, columns: Iterable[str], usual: str | None = None) -> str:
    """Return the decimal mark that these columns use. "1,5" shows a comma; "1,500" is ambiguous.

    `usual` is the mark that the training rows had.
    """
    shown: dict[str, str] = {}
    for column in (column for column in columns if not table.is_typed(column)):
        marks = table.map(column, _mark_shown)
        for mark in set(marks.tolist()) - {""} - set(shown):
            shown[mark] = table.locate_first(column, marks == mark)
    fix = 'Pass --decimal "." or --decimal ",".' if table.from_file else "Make it a float column."
    if "." in shown and "," in shown:
        raise InputError(
            f"{shown[',']} {shown['.']} Use one decimal mark throughout, or name a column of codes "
            f"with {table.option('categorical')} when you fit."
        )
    if "." in shown or "," in shown:
        return "." if "." in shown else ","
    # A point is a decimal point unless something hints at a country where it groups thousands.
    doubtful = shown.get(",?") or ((table.delimiter == ";" or usual == ",") and shown.get(".?"))
    if doubtful:
        raise InputError(f"{doubtful} That may be a decimal or a number of thousands. {fix}")
    return "."


def _mark_shown(cell: str) -> str:
    if "." not in cell and "," not in cell:
        return ""
    marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
    if len(marks) == 2:
        return ",?" if "," in cell else ".?"
    return "".join(marks)


def read_numbers(table: Table, column: str, mark: str, fix: str) -> np.ndarray:
    """Return a column as floats, with NaN if missing. Raise InputError for any other text."""
    values = _parse(table, column, mark)
    table.refuse(column, np.isinf(values), f"That is not a plain number. {fix}")
    return values


def read_measurements(
    table: Table, columns: Iterable[str], mark: str, fix: str, codes: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Read several columns as `read_numbers` does, with one error for the problems of all.

    If the user's missing `codes` are given, outliers that look like other such codes are errors
    too.
    """
    numbers = {column: _parse(table, column, mark) for column in columns}
    problems, suspect = [], None
    for column, values in numbers.items():
        wrong = np.isinf(values)
        if codes is not None and not has_no_codes(table, codes, column):
            far_off = far_off_codes(values)
            wrong, suspect = wrong | far_off, suspect or (column if far_off.any() else None)
        if wrong.any():
            problems.append(table.locate(column, wrong))
    if len(problems) > _MOST_COLUMNS_LISTED:
        more = len(problems) - _MOST_COLUMNS_LISTED
        problems[_MOST_COLUMNS_LISTED:] = [f"So it is in {more:,} more columns."]
    if problems:
        cause = "That is not a plain number"
        if suspect:
            cause += ", or lies far from the rest and looks like a code for a missing value"
            real = f'--na "{suspect}="' if table.from_file else f'na={{"{suspect}": []}}'
            fix += f" If the far-off numbers of a column are real, say so as in {real}."
        raise InputError(("\n" if problems[1:] else " ").join([*problems, f"{cause}. {fix}"]))
    return numbers


def _parse(table: Table, column: str, mark: str) -> np.ndarray:
    """Return a column as floats, with NaN if missing and infinity for a cell that is no number."""
    if table.is_typed(column):
        return table.cells[column].to_numpy(np.float64)
    return table.map(column, functools.partial(_to_float, mark=mark))


def _to_float(cell: str, mark: str) -> float:
    if cell in _NO_NUMBER:
        return math.nan
    return float(cell.translate(_TO_PYTHON[mark])) if _NUMBER[mark].fullmatch(cell) else math.inf
