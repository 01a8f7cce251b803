"""Reading a table's subjects: their durations, events and features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tfdist.errors import InputError, warn
from tfdist.tables.dates import ORDERS, are_dates, time_between
from tfdist.tables.encoding import in_one_spelling
from tfdist.tables.events import EventCoding, learn_coding
from tfdist.tables.missing import check_codes, without_codes
from tfdist.tables.numbers import decimal_mark, holds_numbers, read_measurements
from tfdist.tables.screening import screen
from tfdist.tables.split import looks_like_split
from tfdist.tables.subjects import read_ids, refuse_start_stop, refuse_unnamed_subjects
from tfdist.tables.table import Table, first_place

MAX_SUBGROUPS = 20
_MOST_NAMED_FEATURES = 20
# Sheets often keep the date of death and that of the last contact in two columns.
_NO_END = (
    "Every row needs the time of its event, or else of its last contact. If another column has "
    "it, copy it into this one. Leaving these rows out can bias the results."
)


@dataclass(frozen=True)
class Roles:
    """The user's description of a table's columns. `start` and `end` replace `duration`."""

    duration: str = "duration"
    event: str = "event"
    start: str | None = None
    end: str | None = None
    split: str | None = None
    id: str | None = None
    entry: str | None = None
    weights: str | None = None
    subgroups: str | None = None  # may be a feature too
    censored: Sequence[object] = ()
    causes: Sequence[object] = ()
    na: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()
    decimal: str | None = None
    date_order: str | None = None
    # The decimal mark and date order that were found in the training rows.
    usual_decimal: str | None = None
    usual_date_order: str | None = None
    in_days: bool = False  # whether the durations were taken from dates

    @property
    def named(self) -> dict[str, str]:
        """The column that each option names."""
        times = ("duration",) if self.start is None and self.end is None else ("start", "end")
        options = *times, "event", "split", "id", "entry", "weights"
        columns = {option: getattr(self, option) for option in options}
        return {option: name for option, name in columns.items() if name is not None}


@dataclass(frozen=True)
class Cohort:
    """The rows of a survival table: outcomes, features and how they were read.

    `features` has float columns (NaN if missing) and categorical ones ("" if missing). `ids`
    identifies each row's subject. Without them, every row is a subject of its own.
    """

    durations: np.ndarray
    events: np.ndarray
    features: pd.DataFrame
    coding: EventCoding
    roles: Roles
    ids: np.ndarray | None = None
    subgroups: np.ndarray | None = None
    entry: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> Cohort:
        columns = self.durations[rows], self.events[rows], self.features.iloc[rows]
        optional = self.ids, self.subgroups, self.entry, self.weights
        labels = (None if each is None else each[rows] for each in optional)
        return Cohort(*columns, self.coding, self.roles, *labels)

    @property
    def subjects(self) -> np.ndarray:
        """Each row's subject, numbered from 0 in order of appearance."""
        return np.arange(len(self)) if self.ids is None else pd.factorize(self.ids)[0]

    @property
    def reading(self) -> str:
        """A summary of how the rows were interpreted, for the user to check."""
        subjects = self.subjects.max() + 1
        of = f" of {subjects:,} subjects" if subjects < len(self) else ""
        names = list(self.features.columns)
        named = ", ".join(names[:_MOST_NAMED_FEATURES])
        if len(names) > _MOST_NAMED_FEATURES:
            named += f" and {len(names) - _MOST_NAMED_FEATURES:,} more"
        return (
            f"{len(self):,} rows{of}; {self.coding.describe(self.events)}; "
            f"longest follow-up: {self.spell(self.durations.max())}; features: {named}"
        )

    def spell(self, time: float) -> str:
        """Write a time with its unit, where that is known."""
        return f"{time:g}" + " days" * self.roles.in_days

    @property
    def numeric_by_column(self) -> dict[str, bool]:
        return {name: kind != "category" for name, kind in self.features.dtypes.items()}

    def __len__(self) -> int:
        return len(self.events)


def read_cohort(table: Table, roles: Roles) -> Cohort:
    """Read a training table. Every column that has no other role is a feature."""
    own = _find_roles(table, roles)
    categorical, dropped = (
        {table.find(name, f"Check {table.option(option)}.") for name in names}
        for option, names in (("categorical", roles.categorical), ("drop", roles.drop))
    )
    names = [name for name in table.cells.columns if name not in {*own.values(), *dropped}]
    check_codes(table, roles.na)
    table = without_codes(table, roles.na, set(names))
    for name in [name for name in names if looks_like_split(table, name)]:
        advice = f' To split the rows by it, pass --split "{name}".'
        advice *= table.from_file and not roles.split
        warn(f'Column "{name}" holds only train, val and test, and is left out.{advice}')
        names.remove(name)
    categorical |= table.categorical
    numeric = [name for name in names if name not in categorical and holds_numbers(table, name)]
    mark = _mark(table, roles, own, numeric)

    starts, durations, date_order = _durations(table, own, roles, mark, roles.na)
    coding = learn_coding(table, own["event"], roles.censored, roles.causes, mark)
    events = coding.read(table, own["event"])
    fix = (
        f"Name the codes for a missing value with {table.option('na')}, or correct the cell, or "
        f"read the column as categories with {table.option('categorical')}, or leave it out with "
        f"{table.option('drop')}."
    )
    numbers = read_measurements(table, numeric, mark, fix, roles.na)
    features = pd.DataFrame(
        {name: numbers[name] if name in numbers else table.text(name) for name in names},
        index=table.cells.index,
    )
    in_days = "start" in own and are_dates(table, own["start"], own["end"])
    roles = replace(roles, usual_decimal=mark, usual_date_order=date_order, in_days=in_days)
    cohort = Cohort(durations, events, features, coding, roles, subgroups=_subgroups(table, roles))
    cohort = _with_entry_and_weights(cohort, table, own, mark)
    if "id" in own:
        cohort = _with_ids(cohort, table, own["id"], starts)
    else:
        unnamed = [name for name in table.cells.columns if name not in own.values()]
        refuse_unnamed_subjects(table, unnamed, features, np.c_[durations, events])
    screen(table, features, durations, events)
    return cohort


def read_like(
    table: Table, roles: Roles, coding: EventCoding, is_numeric: Mapping[str, bool]
) -> Cohort:
    """Read a new table with the training table's columns and event codes. `id` is optional."""
    id_column = None if roles.id is None else table.spelling(roles.id)
    own = _find_roles(table, replace(roles, split=None, id=id_column))
    columns = read_features(table, is_numeric, roles.decimal, roles.usual_decimal, roles.na)
    table = without_codes(table, roles.na, ())
    mark = _mark(table, roles, own, [])
    starts, durations, _ = _durations(table, own, roles, mark, None)
    events = coding.read(table, own["event"])
    cohort = Cohort(durations, events, columns, coding, roles, subgroups=_subgroups(table, roles))
    cohort = _with_entry_and_weights(cohort, table, own, mark)
    return cohort if id_column is None else _with_ids(cohort, table, id_column, starts)


def read_features(
    table: Table,
    is_numeric: Mapping[str, bool],
    decimal: str | None,
    usual: str | None = None,
    na: Sequence[str] = (),
) -> pd.DataFrame:
    """Read the training features from a new table, under the names that they had in training."""
    hint = f"The model was trained with it. Add it, or train again with {table.option('drop')}."
    own = {name: table.find(name, hint) for name in is_numeric}
    if len(set(own.values())) < len(own):
        absent = next(name for name in own if name != own[name] and own[name] in own)
        raise InputError(f'{table.source} has no column "{absent}", in just this letter case.')
    table = without_codes(table, na, set(own.values()))
    numeric = [own[name] for name in is_numeric if is_numeric[name]]
    mark = decimal or decimal_mark(table, numeric, usual)
    fix = "The column held numbers in training. Correct or empty the cell"
    fix += ", or name the codes for a missing value with --na." if table.from_file else "."
    numbers = read_measurements(table, numeric, mark, fix)
    columns = {
        name: numbers[column] if is_numeric[name] else table.text(column)
        for name, column in own.items()
    }
    rows = pd.DataFrame(columns, index=table.cells.index)
    if len(blank := rows[(rows.isna() | rows.isin([""])).all(axis=1)]):
        warn(
            f"{table.source} has no feature at all in {len(blank):,} of its rows, first on "
            f"{first_place(blank)}. If that is a note or a row of units, remove it."
        )
    return rows


def _subgroups(table: Table, roles: Roles) -> np.ndarray | None:
    if roles.subgroups is None:
        return None
    column = table.find(roles.subgroups, f"Check {table.option('subgroups')}.")
    cells = in_one_spelling(
        column, pd.Series(without_codes(table, roles.na, [column]).text(column))
    )
    if cells.nunique() > MAX_SUBGROUPS:
        raise InputError(
            f'Column "{column}" has {cells.nunique():,} values, and {table.option("subgroups")} '
            f"takes at most {MAX_SUBGROUPS}. Add a column that groups them, such as bands of age."
        )
    return cells.astype(object).replace("", "(missing)").to_numpy()


def _with_entry_and_weights(cohort: Cohort, table: Table, own: dict[str, str], mark: str) -> Cohort:
    if column := own.get("entry"):
        fix = (
            "An entry is when observation began, on the clock of the durations: 0 or more, and "
            "before the row's end. Correct or remove the row."
        )
        if "start" in own:
            orders = cohort.roles.date_order, cohort.roles.usual_date_order
            entry = time_between(table, (own["start"], column), *orders, mark)[1]
        else:
            entry = read_measurements(table, [column], mark, fix)[column]
        table.refuse(column, ~((entry == 0) | ((entry > 0) & (entry < cohort.durations))), fix)
        cohort = replace(cohort, entry=entry)
    if column := own.get("weights"):
        fix = "A weight is a number above 0. Correct or remove the row."
        weights = read_measurements(table, [column], mark, fix)[column]
        table.refuse(column, ~(weights > 0), fix)
        cohort = replace(cohort, weights=weights)
    return cohort


def _with_ids(cohort: Cohort, table: Table, column: str, starts: np.ndarray | None) -> Cohort:
    cohort = replace(cohort, ids=read_ids(table, column))
    refuse_start_stop(table, column, cohort.subjects, cohort.durations, starts)
    return cohort


def _find_roles(table: Table, roles: Roles) -> dict[str, str]:
    option = table.option
    if (roles.start is None) != (roles.end is None):
        raise InputError(f"{option('start')} and {option('end')} go together. Name both columns.")
    if roles.event is None:
        raise InputError("event is None. Name a column; if no row is censored, fill it with 1.")
    if roles.date_order not in (None, *ORDERS):
        raise InputError(f"date_order is {roles.date_order!r}. Pass one of: {', '.join(ORDERS)}.")
    hints = {
        "duration": f"Name the column of durations with {option('duration')}, or those of dates "
        f"with {option('start')} and {option('end')}.",
        "event": f"Name the column of events with {option('event')}.",
    }
    own = {
        role: table.find(name, hints.get(role, f"Check {option(role)}."))
        for role, name in roles.named.items()
    }
    if len(set(own.values())) < len(own):
        raise InputError(f"{', '.join(map(option, own))} must each name a different column.")
    return own


def _mark(table: Table, roles: Roles, own: dict[str, str], numeric: list[str]) -> str:
    outcomes = [column for role, column in own.items() if role not in ("split", "id")]
    return roles.decimal or decimal_mark(table, [*outcomes, *numeric], roles.usual_decimal)


def _durations(
    table: Table, own: dict[str, str], roles: Roles, mark: str, codes: Sequence[str] | None
) -> tuple[np.ndarray | None, np.ndarray, str | None]:
    """Return the starts, durations and date order; with a column of durations, only durations."""
    last = own["duration" if "duration" in own else "end"]
    table.refuse(last, table.is_empty(last), _NO_END)
    if "duration" not in own:
        columns = own["start"], own["end"]
        return time_between(table, columns, roles.date_order, roles.usual_date_order, mark)
    fix = "A duration is a number of 0 or more, in one unit throughout. Correct or remove the row."
    durations = read_measurements(table, [last], mark, fix, codes)[last]
    table.refuse(last, ~(durations >= 0), fix)
    return None, durations, None
