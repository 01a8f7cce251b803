"""Read a column of events: which values mean censored, and which are causes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tfdist.errors import InputError
from tfdist.tables.numbers import holds_numbers, read_numbers
from tfdist.tables.table import Table, label, normalize_name

MAX_CAUSES = 20

Cause = int | str

_AS_NUMBER = dict.fromkeys(["true", "yes", "y"], "1")
_AS_NUMBER |= dict.fromkeys(["false", "no", "n"], "0")
_SAYS_CENSORED = re.compile(r"(right )?cens(or|ored|oring)?")
_SAYS_NO_EVENT = re.compile(r"alive|living|none|no event|event free")
_NAMED_FOR_SURVIVORS = re.compile(r"(?<!li)cens|cnsr|alive|living|surviv(ed|ing|or|al$)|free")
# Each is a cause in one study and censoring in another.
_DOUBTFUL = re.compile(
    r"\b(alive|cens|drop|end of|lost|lt?fu|missing|no\b|not\b|ongoing|unknown|withdr)"
)
_CODES = "Write 0 for censored, and 1 for the event or 1, 2, ... for competing causes."


@dataclass(frozen=True)
class EventCoding:
    """The meaning of an event column's values: censored, or one of the causes.

    Cause number k, counted from 1, is `causes[k - 1]`, and `values[k - 1]` are the cells that stand
    for it. Run folders before format 3 have no `values`.
    """

    censored: list[str]
    causes: list[Cause]
    values: list[list[str]] = field(default_factory=list)

    def number(self, cause: object) -> int | None:
        numbers = {_key(each): number for number, each in enumerate(self.causes, start=1)}
        return numbers.get(_key(cause))

    def read(self, table: Table, column: str) -> np.ndarray:
        groups = enumerate([self.censored, *self.values])
        numbers = {_key(value): number for number, group in groups for value in group}
        events = table.map(column, lambda cell: numbers.get(_key(cell), self.number(cell) or -1))
        table.refuse(column, events < 0, f"The values known are: {self}.")
        return events

    def describe(self, events: np.ndarray | None = None) -> str:
        """Describe the coding in words, with each outcome's row count if `events` is given."""
        outcomes = [", ".join(self.censored) or "none", *map(str, self.causes)]
        for number, group in enumerate(self.values, start=1):
            if list(map(_key, group)) != [_key(outcomes[number])]:
                outcomes[number] += f" = {' + '.join(group)}"
        if events is not None:
            counts = np.bincount(events, minlength=len(outcomes))
            outcomes = [f"{each} ({n:,} rows)" for each, n in zip(outcomes, counts, strict=True)]
        plural = "s" if len(self.causes) > 1 else ""
        return f"censored: {outcomes[0]}; cause{plural}: {', '.join(outcomes[1:])}"

    def __str__(self) -> str:
        return self.describe()


def learn_coding(
    table: Table, column: str, censored: Sequence[object], listed: Sequence[object], mark: str
) -> EventCoding:
    """Work out which values of an event column mean censored and which are causes.

    `listed` has the user's causes: each a value, NAME=VALUE+VALUE, or (name, values).
    """
    table.refuse(column, table.is_empty(column), "Say how the row ended, or remove it.")
    if holds_numbers(table, column) and not censored and not listed:
        numbers = read_numbers(table, column, mark, _CODES)
        table.refuse(column, ~np.isin(numbers, np.arange(MAX_CAUSES + 1)), _how(table, _CODES))
    spellings = {_key(cell): cell for cell in sorted(table.text(column).categories)}
    keys = sorted(
        spellings, key=lambda key: (not key.isdecimal(), key.isdecimal() and int(key), key)
    )
    where = f'{table.source}: column "{column}"'
    shown = {
        key: key if cell[0].isdecimal() and key.isdecimal() else f'"{cell[:40]}"'
        for key, cell in spellings.items()
    }
    holds = ", ".join(shown[key] for key in keys[:25])

    groups = [_group(entry, keys) for entry in listed]
    # A column of 1s alone has no 0, but "censored=0" still says what its 1s mean.
    named = [("censored", each) for each in censored if (keys, _key(each)) != (["1"], "0")]
    named += [("causes", value) for _, values in groups for value in values]
    for option, value in named:
        if _key(value) not in keys:
            raise InputError(
                f'{where} has no value "{value}". Check {table.option(option)}; it holds {holds}.'
            )
    taken = [_key(value) for _, values in groups for value in values]
    ends = list(dict.fromkeys(map(_key, censored)))
    for used in ([*ends, *taken], [_key(name) for name, _ in groups]):
        if twice := [key for key, count in Counter(used).items() if count > 1]:
            raise InputError(
                f"{table.option('causes')} and {table.option('censored')} name "
                f'"{spellings.get(twice[0], twice[0])}" twice. Give it one meaning.'
            )
    for_survivors = _NAMED_FOR_SURVIVORS.search(normalize_name(column)) and keys[-1].isdecimal()
    if for_survivors and not ends and not listed:
        option = "--censored " if table.from_file else "censored="
        raise InputError(
            f"{where} holds {holds}, and its name suggests that 1, or yes, means no event, as in "
            f"CDISC's CNSR. If so, pass {option}1, with any other codes for censoring. If 1 means "
            f"an event, pass {option}0."
        )
    if not ends and listed and len(taken) == len(keys):
        return EventCoding([], *_named(groups, where))  # no row is censored
    guess = _plainly_censored([key for key in keys if key not in taken])
    ends = ends or [key for key in guess if key not in taken]
    others = [key for key in keys if key not in ends and key not in taken]
    # In CNSR, 0 is the event, and 2 is another reason for censoring.
    unclear = len(others) > 1 and (not others[-1].isdecimal() or (for_survivors and "0" in others))
    if not ends:
        raise InputError(
            f"{where} holds {holds}{' and no 0' * ('0' not in keys and keys[0].isdecimal())}, so "
            f"it is unclear which rows are censored. {_how(table, '')}"
            + (f" {_how_to_list(table)}" if unclear and len(keys) > 2 else "")
        )
    if unclear or (listed and others):
        left = ", ".join(shown[key] for key in others[:25])
        raise InputError(
            f"{where} holds {holds}. It is unclear what to make of {left}: a cause of its own, "
            f"another name for one, or censoring. {_how(table, '')} {_how_to_list(table)}"
        )
    coding = EventCoding(
        [spellings.get(key, key) for key in ends],
        *_named(groups or [(spellings[key], [spellings[key]]) for key in others], where),
    )
    if not censored and not listed and ends == ["0"]:
        _refuse_gap(table, column, coding)
    return coding


def _named(groups: list[tuple[str, list[str]]], where: str) -> tuple[list[Cause], list[list[str]]]:
    if not groups:
        raise InputError(f"{where} has no events: every row is censored. {_CODES}")
    if len(groups) > MAX_CAUSES:
        raise InputError(f"{where} has {len(groups):,} causes; the limit is {MAX_CAUSES}.")
    causes = [int(_key(name)) if _key(name).isdecimal() else name for name, _ in groups]
    return causes, [values for _, values in groups]


def _group(entry: object, keys: list[str]) -> tuple[str, list[str]]:
    """Parse an entry into a cause's name and values. A value may itself contain "=" or "+"."""
    if isinstance(entry, tuple):
        return label(entry[0]), list(map(label, entry[1]))
    text = label(entry).strip()
    if _key(text) in keys:
        return text, [text]
    name, joined = text.split("=", 1) if "=" in text else ("", text)
    values = [each.strip() for each in ([joined] if _key(joined) in keys else joined.split("+"))]
    return name.strip() or values[0], values


def _plainly_censored(keys: list[str]) -> list[str]:
    """Return the values that clearly mean censored, or none if that is in doubt."""
    if all(key.isdecimal() for key in keys):
        return ["0"] if "0" in keys or keys == ["1"] else []
    ends = [key for key in keys if _SAYS_CENSORED.fullmatch(key) or _SAYS_NO_EVENT.fullmatch(key)]
    others = [key for key in keys if key not in ends]
    return [] if any(key == "0" or _DOUBTFUL.search(key) for key in others) else ends


def _refuse_gap(table: Table, column: str, coding: EventCoding) -> None:
    """Raise InputError if the causes' numbers have a gap, which suggests 9 for "unknown"."""
    gap = next(code for code in range(1, MAX_CAUSES + 2) if code not in coding.causes)
    beyond = table.map(column, lambda cell: int(_key(cell)) > gap)
    fix = f"If the other values are causes all the same, set {table.option('censored')} to 0."
    table.refuse(column, beyond, f"No row has cause {gap}. {_CODES} {fix}")


def _how_to_list(table: Table) -> str:
    example = (
        '--causes "relapse,death=dead+died"'
        if table.from_file
        else 'causes={"relapse": "relapse", "death": ["dead", "died"]}'
    )
    return f"List the causes, joining the values that mean the same one, as in {example}."


def _how(table: Table, lead: str) -> str:
    return f"{lead} Name the values that mean censored with {table.option('censored')}.".strip()


def _key(value: object) -> str:
    """Normalize an event value, so that "1.0", "Yes" and True all become "1"."""
    text = normalize_name(label(value))
    if whole := re.fullmatch(r"\+?([0-9]{1,9})([.,]0*(e\+0+)?)?", text):
        return str(int(whole[1]))
    return _AS_NUMBER.get(text, re.sub(r"(?<=\w)-(?=\w)|(?<=\w)\.$", " ", text).strip())
