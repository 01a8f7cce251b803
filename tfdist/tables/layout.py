"""Find the header row, which may lie below titles or notes, and make a table of the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tfdist.errors import InputError, warn
from tfdist.tables.table import Table, as_text, clean, normalize_name, require_distinct

MAX_COLUMNS = 5_000
HEADER_WITHIN_ROWS = 50


def header_score(row: Iterable[str], expected: Sequence[str]) -> tuple[int, int]:
    """Score a row as a candidate header; the first row with the highest score wins.

    More of the expected names score higher. Among rows that lack some, so do more cells.
    """
    names = [normalize_name(cell) for cell in row if cell.strip()]
    wanted = {normalize_name(name) for name in expected}
    found = len(wanted.intersection(names))
    return found, len(names) if found < len(wanted) else 0


def require_narrow(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


def from_rows(rows: Iterator[tuple[int, list[Any]]], source: str, delimiter: str = "") -> Table:
    """Make a table from numbered, non-empty rows, the header first. A sheet has no delimiter."""
    place = "line" if delimiter else "row"
    quotes = f", or put quotes round a cell that contains {delimiter!r}" if delimiter else ""
    header_line, header = next(rows, (0, []))
    require_narrow(source, len(header))
    names = [clean(name) for name in header]
    require_distinct(source, names)
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    body = {}
    for line, row in rows:
        if len(row) < width or "".join(row[len(names) :]).strip():
            raise InputError(
                f"{source}, {place} {line} has {len(row)} cells, but the header on {place} "
                f"{header_line} has {width}. Give each row a cell for each column{quotes}, and "
                "remove notes and totals."
            )
        body[line] = row if len(row) == len(names) else (row + [""] * len(names))[: len(names)]
    if not body:
        raise InputError(f"{source} has no rows of data. It needs a header, then a row a subject.")

    lines, grid = pd.Index(body, name=place), np.array(list(body.values()), dtype=object)
    columns: dict[str, pd.Categorical] = {}
    for index, name in enumerate(names):
        cells = as_text(grid[:, index])
        if name:
            columns[name] = cells
        elif index >= width and (cells != "").any():
            raise InputError(
                f"{source}, {place} {lines[cells != ''][0]} has a value after the last named "
                f"column. Name that column{quotes}."
            )
        elif (cells != "").any():
            warn(f"{source}: column {index + 1} has no name in the header, and is left out.")
    return Table(source, pd.DataFrame(columns, index=lines), delimiter)
