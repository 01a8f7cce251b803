"""Read delimited text into a table that records each row's line number."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator, Sequence

from tfdist.errors import InputError
from tfdist.tables.layout import HEADER_WITHIN_ROWS, from_rows, header_score
from tfdist.tables.table import Table

DELIMITERS = ",;\t|"


def parse_table(text: str, source: str, expected: Sequence[str]) -> Table:
    delimiter, header_line = _find_header(text, expected)
    return from_rows(_rows(text, delimiter, header_line, source), source, delimiter)


def _find_header(text: str, expected: Sequence[str]) -> tuple[str, int]:
    """Return the header's delimiter and line number."""
    best, found = (0, 0), (",", 1)
    for delimiter in DELIMITERS:
        reader = csv.reader(
            io.StringIO(text[:2_000_000], newline=None), delimiter=delimiter, skipinitialspace=True
        )
        first_line = 1
        try:
            for row in itertools.islice(reader, HEADER_WITHIN_ROWS):
                if (score := header_score(row, expected)) > best:
                    best, found = score, (delimiter, first_line)
                first_line = reader.line_num + 1
        except csv.Error:
            continue  # Under the wrong delimiter, a wide row is one cell over the module's limit.
    return found


def _rows(
    text: str, delimiter: str, first_line: int, source: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, after the number of the line on which it starts."""
    lines = itertools.islice(io.StringIO(text, newline=None), first_line - 1, None)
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
