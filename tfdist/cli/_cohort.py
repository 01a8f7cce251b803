"""From a table of text to subjects: durations, events, features, and the part each belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tfdist.cli._config import EXAMPLE_TABLE, TableData
from tfdist.cli._numbers import decimal_mark, for_each_cell, holds_numbers, read_numbers
from tfdist.cli._split import assign_parts, looks_like_split
from tfdist.cli._table import Table, parse_table, read_table
from tfdist.errors import InputError, warn

MAX_CAUSES = 20
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_EVENT_CODES = "Write 0 for censored, and 1 for the event or 1, 2, ... for competing causes."


@dataclass(frozen=True)
class Cohort:
    """`features` has float columns (NaN if missing) and categorical ones ("" if missing)."""

    durations: np.ndarray
    events: np.ndarray
    features: pd.DataFrame
    parts: np.ndarray


def read_cohort(data: TableData, seed: int) -> Cohort:
    table = _open(data)
    duration = table.find(data.duration, "Name the column of durations with --duration.")
    event = table.find(data.event, "Name the column of events with --event.")
    split = table.find(data.split, "Check --split.") if data.split else None
    if len({duration, event, split}) < 3:
        raise InputError("--duration, --event and --split must each name a different column.")
    categorical = {table.find(name, "Check --categorical.") for name in data.categorical}

    names = [name for name in table.cells.columns if name not in (duration, event, split)]
    for name in [name for name in names if looks_like_split(table, name)]:
        advice = "" if split else f' To split the rows by it, pass --split "{name}".'
        warn(f'Column "{name}" holds only train, val and test, and is left out.{advice}')
        names.remove(name)
    numeric = [name for name in names if name not in categorical and holds_numbers(table, name)]
    mark = data.decimal or decimal_mark(table, [duration, event, *numeric])

    durations, events = _durations(table, duration, mark), _events(table, event, mark)
    fix = "Correct or empty the cell, or read the column as categories with --categorical."
    features = {
        name: read_numbers(table, name, mark, fix) if name in numeric else table.cells[name].array
        for name in names
    }
    parts = assign_parts(table, split, events, seed)
    return Cohort(durations, events, pd.DataFrame(features, index=table.cells.index), parts)


def read_features(
    path: Path, numeric: Sequence[str], categorical: Sequence[str], decimal: str | None
) -> pd.DataFrame:
    """These columns of a new table, under the names that they had in training."""
    table = read_table(path, [*numeric, *categorical])
    own = {
        name: table.find(name, "The model was trained with it.")
        for name in [*numeric, *categorical]
    }
    mark = decimal or decimal_mark(table, [own[name] for name in numeric])
    fix = "The column held numbers in training. Correct or empty the cell."
    features = {name: read_numbers(table, own[name], mark, fix) for name in numeric}
    features.update({name: table.cells[own[name]].array for name in categorical})
    return pd.DataFrame(features, index=table.cells.index)


def _open(data: TableData) -> Table:
    expected = [data.duration, data.event, *([data.split] if data.split else [])]
    if data.path != EXAMPLE_TABLE:
        return read_table(Path(data.path), expected)
    from lifelines.datasets import load_gbsg2

    # Despite its name, "cens" is 1 for an event.
    frame = load_gbsg2().rename(columns={"time": "duration", "cens": "event"})
    return parse_table(frame.to_csv(index=False), "The example table (no --data)", expected)


def _durations(table: Table, column: str, mark: str) -> np.ndarray:
    fix = "A duration is a number of 0 or more, in one unit throughout."
    durations = read_numbers(table, column, mark, fix)
    table.refuse(column, ~(durations >= 0), f"{fix} Correct or remove the row.")
    return durations


def _events(table: Table, column: str, mark: str) -> np.ndarray:
    if holds_numbers(table, column):
        events = read_numbers(table, column, mark, _EVENT_CODES)
    else:
        events = for_each_cell(table, column, lambda cell: _YES_OR_NO.get(cell.casefold(), np.nan))
    table.refuse(column, ~np.isin(events, np.arange(MAX_CAUSES + 1)), _EVENT_CODES)
    codes = np.unique(events).astype(int).tolist()
    where = f'{table.source}: column "{column}"'
    if codes == [0]:
        raise InputError(f"{where} has no events: every row is censored. {_EVENT_CODES}")
    if codes[0] != 0 and codes != [1]:
        raise InputError(
            f"{where} holds {', '.join(map(str, codes))} and no 0, so it is unclear whether "
            f"{codes[0]} means censored or a cause. {_EVENT_CODES}"
        )
    gap = next(code for code in range(1, MAX_CAUSES + 2) if code not in codes)
    table.refuse(column, events > gap, f"No row has cause {gap}. {_EVENT_CODES}")
    return events.astype(int)
