"""Read the time between two columns of dates, with one order of day and month for both."""

from __future__ import annotations

import datetime
import functools
import math
import re

import numpy as np
from dateutil import parser

from tfdist.errors import InputError, warn
from tfdist.tables.numbers import holds_numbers, read_numbers
from tfdist.tables.table import Table

ORDERS = ("dmy", "mdy", "ymd")

_DIGITS_ALONE = re.compile(r"([0-9]{1,4})([-/. ]) ?([0-9]{1,2})\2 ?([0-9]{1,4})(?![0-9])[.,]?(.*)")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* ", re.IGNORECASE)
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_EPOCH = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)
# Dates that pass for numbers: 03.2019, 050131, and any above a spreadsheet's day numbers.
_PART_OF_A_DATE = re.compile(r"[01][0-9]\.(19|20)[0-9]{2}|0[0-9]{5}")
_LARGEST_NUMBER = 100_000
# Dates outside these are typos, or placeholders for no date: 1900-01-01, 9999-12-31.
_EARLIEST, _LATEST = "1900-01-02", "2299-12-31"
_FIX = "Write a whole date, such as 2024-03-31, or remove the row."


def are_dates(table: Table, start: str, end: str) -> bool:
    """Return whether two columns are read as dates, and not as plain numbers."""
    look_like_numbers = holds_numbers(table, start) and holds_numbers(table, end)
    return not look_like_numbers or _has_date(table, start)


def time_between(
    table: Table, columns: tuple[str, str], order: str | None, usual: str | None, mark: str
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Return the starts, the durations between two columns, and the dates' order.

    Dates give days, and plain numbers keep their unit. `order` is the one that the user gave.
    `usual` is that of the training rows, and settles an ambiguity.
    """
    start, end = columns
    if not are_dates(table, start, end):
        first, last = (read_numbers(table, column, mark, _FIX) for column in columns)
        for column, values in ((start, first), (end, last)):
            partial = table.map(column, lambda cell: bool(_PART_OF_A_DATE.fullmatch(cell)))
            table.refuse(column, partial | ~(np.abs(values) < _LARGEST_NUMBER), _FIX)
        warn(
            f'"{start}" and "{end}" hold plain numbers, not dates. A duration is their difference.'
        )
    else:
        (first, last), order = _read_dates(table, columns, order, usual)
    table.refuse(end, last < first, f'That is before its "{start}". Correct or remove the row.')
    return first, np.round(last - first, 9), order  # rounded, so that equal spans tie


def _has_date(table: Table, column: str) -> bool:
    """Return whether a column holds dates that look like numbers, as 20240331 or 31.03.2024."""
    cells = table.text(column).categories[:20]
    spelt = (cell for cell in cells if _DIGITS_ALONE.match(cell) or re.fullmatch(r"\d{8}", cell))
    return any(not math.isnan(_day(cell, order)) for cell in spelt for order in ORDERS)


def _read_dates(
    table: Table, columns: tuple[str, str], given: str | None, usual: str | None
) -> tuple[np.ndarray, str | None]:
    def read(order: str) -> np.ndarray:
        day = functools.partial(_day, order=order, year_first=given == "ymd")
        return np.stack([table.map(column, day) for column in columns])

    readings = {order: read(order) for order in ([given] if given else ORDERS)}
    failures = {order: np.isnan(days).sum() for order, days in readings.items()}
    possible = [each for each in readings if failures[each] == min(failures.values())]
    cells = [cell for column in columns for cell in table.text(column).categories]
    if usual in possible:
        possible = [usual]
    elif "dmy" in possible and all(re.match(r"\d+\. ?\d+\. ?\d{4}", cell) for cell in cells):
        possible = ["dmy"]  # as in every country that writes dates with points
    order, *rivals = possible
    earliest, latest = (_day(limit, "ymd") for limit in (_EARLIEST, _LATEST))
    for column, days in zip(columns, readings[order], strict=True):
        table.refuse(column, table.is_empty(column), _FIX)
        table.refuse(column, np.isnan(days), f"That is no date in the order of the others. {_FIX}")
        real = f"Write a real date, from {_EARLIEST} to {_LATEST}: if open, the last contact."
        table.refuse(column, (days < earliest) | (days > latest), real)
    for rival in rivals:
        for column, differs in zip(columns, readings[order] != readings[rival], strict=True):
            if differs.any():
                raise InputError(
                    f"{table.locate_first(column, differs)} No date shows which part is the day. "
                    f"Set {table.option('date_order')} to {order} or {rival}."
                )
    return readings[order], None if rivals else order


def _day(cell: str, order: str, year_first: bool = False) -> float:
    """Return a date as days since `_EPOCH`, or NaN if the cell is not a complete date."""
    cell = _WEEKDAY.sub("", cell)
    try:
        if match := _DIGITS_ALONE.fullmatch(cell):
            cell = _as_iso(match, order)
        try:
            moment = datetime.datetime.fromisoformat(cell)
        except ValueError:
            moment = _parse_words(cell, year_first)
        moment = moment.replace(tzinfo=moment.tzinfo or datetime.UTC)
        return (moment - _EPOCH) / datetime.timedelta(days=1)
    except (ValueError, OverflowError):
        return math.nan


def _as_iso(match: re.Match[str], order: str) -> str:
    first, _, second, third, time = match.groups()
    if len(first) == 4:
        order = "ymd"
    part = dict(zip(order, (first, second, third), strict=True))
    if len(part["y"]) not in (2, 4):
        raise ValueError("no year")
    year = int(part["y"]) if len(part["y"]) == 4 else _past_year(int(part["y"]))
    return f"{year:04}-{int(part['m']):02}-{int(part['d']):02}{time}"


def _parse_words(cell: str, year_first: bool) -> datetime.datetime:
    cell = re.sub(r"(?<=[A-Za-z][0-9]{4}):", " ", cell)  # SAS's 31MAR2024:10:30:00
    # The parser fills in missing parts, so a date is complete only if two defaults give the same
    # one.
    one, other = (
        parser.parse(cell, default=datetime.datetime(*filling), yearfirst=year_first)
        for filling in ((2000, 1, 1), (2004, 3, 3))
    )
    has_year = re.search(r"(?<![0-9])[0-9]{4}(?![0-9])", cell)
    if one != other or not (_MONTH.search(cell) or re.match("[0-9]{4}-..-..", cell)):
        raise ValueError("not a whole date")
    return one if has_year else one.replace(year=_past_year(one.year % 100))


def _past_year(two_digits: int) -> int:
    """Expand a two-digit year to the latest such year not in the future, so 75 is 1975."""
    this_year = datetime.date.today().year
    return this_year - (this_year - two_digits) % 100
