"""Codes that stand for a missing value, such as 999 or "Unknown"."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tfdist.errors import InputError, did_you_mean
from tfdist.tables.table import Table, code_key, relabelled

# What registries and statistics packages write for "unknown", "refused" and "not applicable".
_USUAL_CODE = re.compile(r"-[1789]|9|-?(9+[6-9]|88+|77+)(\.9+)?")
_MIN_ROWS = 20


def check_codes(table: Table, codes: Iterable[str]) -> None:
    """Raise InputError for a COLUMN=CODE whose column the table lacks."""
    for entry in codes:
        name, equals, _ = entry.partition("=")
        if equals and re.search(r"\w", name) and _split(table, entry)[0] is None:
            raise InputError(
                f'{table.option("na")} has "{entry}", but {table.source} has no column "{name}".'
                + did_you_mean(name, table.cells.columns)
            )


def without_codes(table: Table, codes: Sequence[str], features: Collection[str]) -> Table:
    """Empty the cells that hold a code. CODE applies to `features`, and COLUMN=CODE to one column.

    A bare code does not apply to the outcomes, because 999 is also a plausible number of days.
    """
    if not codes:
        return table
    entries, cells = [_split(table, entry) for entry in codes], table.cells.copy(deep=False)
    for column in table.cells.columns:
        scopes = (column, None) if column in features else (column,)
        keys = {code_key(code) for scope, code in entries if scope in scopes}
        if not keys:
            continue
        text = table.verbatim(column)
        labels = ["" if code_key(cell) in keys else cell for cell in text.categories]
        emptied = relabelled(text.codes, labels)
        cells[column] = cells[column].mask(emptied == "") if table.is_typed(column) else emptied
    return dataclasses.replace(table, cells=cells)


def has_no_codes(table: Table, codes: Iterable[str], column: str) -> bool:
    """Return whether the user has said, with a bare COLUMN=, that all its numbers are real."""
    return any(_split(table, entry) == (column, "") for entry in codes)


def far_off_codes(values: np.ndarray) -> np.ndarray:
    """Return a mask of the numbers that look like missing codes and lie far from the rest."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    # The test of spelling is slow, and a code has one decimal or two at most.
    is_code = np.round(distinct, 2) == distinct
    is_code[is_code] = [bool(_USUAL_CODE.fullmatch(f"{n:.15g}")) for n in distinct[is_code]]
    real = distinct[~is_code]
    if len(real) < 2 or counts[~is_code].sum() < _MIN_ROWS:
        return np.zeros(len(values), bool)
    low, high, step = real[0], real[-1], np.median(np.diff(real))
    far = (distinct - high > high - low) | (low - distinct > high - low)
    far |= (low >= 0) & (distinct < 0) & (low - distinct > 5 * step)
    # The shorter a code, the likelier it is to be a real outlier.
    repeated = counts >= np.select([abs(distinct) > 700, abs(distinct) > 10], [1, 2], 3)
    return np.isin(values, distinct[is_code & far & repeated])


def _split(table: Table, entry: str) -> tuple[str | None, str]:
    """Split an entry into its column, or None if it names none, and its code."""
    for equals in re.finditer("=", entry):
        if (column := table.spelling(entry[: equals.start()])) is not None:
            return column, entry[equals.end() :].strip()
    return None, entry
