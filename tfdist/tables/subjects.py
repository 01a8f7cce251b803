"""Tell which rows belong to one subject, so that no split or resample separates them."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tfdist.errors import InputError
from tfdist.tables.table import Table, normalize_name

_NAMED_AS_SUBJECT = re.compile(
    r"(case|p|pat|participant|patient|person|pt|record|study|u|u?subj|subject)? ?id"
    r"|(participant|patient|pt|subject)( ?(no|nr|number|barcode))?|mrn"
)
_MANY = 10
_FEW_PAIRS = 3
_LEAK = "Rows of one subject among both the training and the test rows would inflate every score."


def read_ids(table: Table, column: str) -> np.ndarray:
    """Return each row's identifier, normalized for case and spacing."""
    cells = table.verbatim(column)
    table.refuse(column, cells == "", "Give every row the identifier of its subject.")
    return np.array([normalize_name(cell) for cell in cells.categories], object)[cells.codes]


def refuse_unnamed_subjects(
    table: Table, columns: Iterable[str], features: pd.DataFrame, outcomes: np.ndarray
) -> None:
    """Raise InputError if no `id` was given but subjects clearly have several rows."""
    option = table.option("id")
    for name in (name for name in columns if _NAMED_AS_SUBJECT.fullmatch(normalize_name(name))):
        cells = table.text(name)
        ids = pd.Series(cells[cells != ""])
        if _MANY <= ids.nunique() < len(ids):
            raise InputError(
                f'{table.source}: column "{name}" has {ids.nunique():,} identifiers in '
                f'{len(ids):,} rows. {_LEAK} Name "{name}" with {option}, which keeps them '
                "together. If it does not identify subjects, rename it."
            )
    if features.empty:
        return
    inputs = pd.util.hash_pandas_object(features, index=False).to_numpy()
    # Coarse columns repeat by chance, as they still do when the outcomes are shuffled.
    copies, by_chance = (
        pd.DataFrame(each).assign(inputs=inputs).duplicated().sum()
        for each in (outcomes, np.random.default_rng(0).permutation(outcomes))
    )
    if copies > max(_MANY, len(inputs) / 20, _MANY * by_chance):
        raise InputError(
            f"{table.source} has {copies:,} rows that repeat another row's features and outcome. "
            f"{_LEAK} Remove the copies, or name a column of subjects with {option}."
        )


def refuse_start_stop(
    table: Table,
    column: str,
    subjects: np.ndarray,
    durations: np.ndarray,
    starts: np.ndarray | None,
) -> None:
    """Raise InputError if rows cut a subject's follow-up into intervals: R's Surv(start, stop).

    `starts` are the rows' first days. Without them, any column of numbers may hold the starts.
    """
    rows = np.flatnonzero(np.bincount(subjects)[subjects] > 1)
    if not rows.size:
        return
    subject, duration = subjects[rows], durations[rows]
    if starts is not None:
        # Between dates, the next interval may begin on the following day.
        found = _chained(subject, starts[rows], starts[rows] + duration, gaps=(0, 1), least=1)
    else:
        numbers = (_as_numbers(table, name)[rows] for name in table.cells.columns)
        found = any(
            _chained(subject, start, stop, gaps=(0,), least=_FEW_PAIRS)
            for start in numbers
            for stop in (duration, start + duration)
        )
    if found:
        raise InputError(
            f'{table.source} has start-stop rows: within a subject of column "{column}", one row '
            "begins where another ends. DeepHit takes no time-varying features. Keep one row a "
            "subject, with the features at the start, the whole duration and the last event."
        )


def _chained(
    subject: np.ndarray, start: np.ndarray, stop: np.ndarray, gaps: tuple[int, ...], least: int
) -> bool:
    """Return whether most rows begin where their subject's previous row stops."""
    order = np.lexsort((start, subject))
    earlier, later = order[:-1], order[1:]
    paired = subject[earlier] == subject[later]
    meets = np.isin(np.round(start[later] - stop[earlier], 6), gaps)
    count = np.sum(paired & meets & (start[later] > start[earlier]))
    return bool(count >= max(least, paired.sum() / 2))


def _as_numbers(table: Table, column: str) -> np.ndarray:
    """Return a column as floats, with NaN for any text, since a dropped one may hold anything."""
    if table.is_typed(column):
        return table.cells[column].to_numpy(np.float64)
    cells = table.verbatim(column)
    numbers = pd.to_numeric(cells.categories.str.replace(",", "."), errors="coerce")
    return np.where(np.isfinite(numbers), numbers, np.nan)[cells.codes]


def outcome_of_subjects(subjects: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the outcome by which to stratify each subject: the highest of its event codes."""
    outcomes = np.zeros(subjects.max() + 1, int)
    np.maximum.at(outcomes, subjects, events)
    return outcomes
