"""Warn of identifiers and leaked outcomes: features that score well but predict nothing new."""

from __future__ import annotations

import math
import re

import numpy as np
import pandas as pd

from tfdist.errors import warn
from tfdist.tables.table import Table, label, normalize_name

MIN_ROWS, MAX_ROWS = 30, 20_000
_NAMED_AS_ID = re.compile(
    r"\b(uid|mrn|sno|unnamed|(p|pat|patient|pt|case|record|study|u?subj|subject)?id)\b"
    r"|^(index|patient|participant|subject|record)$|[a-z] ?(no|nr|number)$"
)
# The log probability below which a pattern is not chance, even among thousands of columns.
_NO_ACCIDENT = math.log(1e-12)


def screen(table: Table, features: pd.DataFrame, durations: np.ndarray, events: np.ndarray) -> None:
    if len(features) < MIN_ROWS:
        return
    rows = np.random.default_rng(0).permutation(len(features))[:MAX_ROWS]
    time, had_event = durations[rows], events[rows] > 0
    drop = f"leave it out with {table.option('drop')}"
    for name, cells in features.items():
        sample = cells.iloc[rows]
        if _is_identifier(name, cells):
            carry = f"or name it with {table.option('id')}"
            warn(f'Column "{name}" looks like an identifier. If it is, {drop}, {carry}.')
        elif sign := _follows_outcome(sample, time, had_event) or _decides_event(sample, had_event):
            warn(
                f'Column "{name}" may give the outcome away: {sign}. Unless it was known when '
                f"follow-up began, {drop}."
            )


def _is_identifier(name: str, cells: pd.Series) -> bool:
    numbers = cells.dropna()
    if cells.dtype == "category" or len(numbers) < MIN_ROWS or (numbers % 1 != 0).any():
        return False  # the encoding leaves such text out
    distinct = numbers.nunique() / len(numbers)
    counts_up = (
        numbers.max() - numbers.min() < 1.5 * len(numbers) or numbers.is_monotonic_increasing
    )
    named = _NAMED_AS_ID.search(normalize_name(name)) and numbers.nunique() >= MIN_ROWS
    return bool((counts_up and distinct > 0.9) or (named and distinct > 0.2))


def _follows_outcome(cells: pd.Series, time: np.ndarray, had_event: np.ndarray) -> str | None:
    if cells.dtype == "category":
        if cells.nunique() > len(cells) / MIN_ROWS:
            return None
        # Each category stands for its share of events.
        cells = pd.Series(had_event * 1.0).groupby(cells.cat.codes.to_numpy()).transform("mean")
    values = cells.to_numpy()
    known = ~np.isnan(values)
    if known.sum() < MIN_ROWS:
        return None
    # Small whole numbers also match by chance, so subtract the matches with shifted rows.
    if np.mean(values == time) - np.mean(values == np.roll(time, 1)) > 0.15:
        return f"it equals the duration in {np.mean(values == time):.0%} of the rows"
    ranks, time_ranks = (pd.Series(each[known]).rank().to_numpy() for each in (values, time))
    if ranks.std() and time_ranks.std() and abs(np.corrcoef(ranks, time_ranks)[0, 1]) > 0.95:
        return "it rises or falls with the duration almost exactly"
    with_event, without = ranks[had_event[known]], ranks[~had_event[known]]
    if min(len(with_event), len(without)) >= MIN_ROWS / 2:
        higher = (with_event.mean() - (len(with_event) + 1) / 2) / len(without)
        if abs(higher - 0.5) > 0.48:
            return "it tells events from censored rows almost exactly"
    return None


def _decides_event(cells: pd.Series, had_event: np.ndarray) -> str | None:
    if cells.dtype != "category" and cells.nunique() > 20:
        cells = cells.where(cells.isna(), math.inf)  # only whether it is empty is left
    codes, values = pd.factorize(cells, use_na_sentinel=False)
    rows, events = np.bincount(codes), np.bincount(codes, had_event)
    for hits, outcome in ((events, "has an event"), (rows - events, "is censored")):
        chance = rows * math.log(hits.sum() / rows.sum() or 1)
        if (found := np.flatnonzero((hits == rows) & (chance < _NO_ACCIDENT))).size:
            value = values[found[0]]
            state = "filled" if value == math.inf else f'"{label(value)[:40]}"'
            state = "empty" if pd.isna(value) or value == "" else state
            return f"each of {rows[found[0]]:,} rows in which it is {state} {outcome}"
    return None
