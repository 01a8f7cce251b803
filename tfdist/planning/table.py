"""Plans as text: a column for each machine."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfdist.hardware.description import kind_of
from tfdist.hardware.memory import show_bytes

_WIDTH, _GAP = 100, 2
_UNKNOWN = "-"
# (least seconds for which the unit is used, its name, its length in seconds)
_TIME_UNITS = (
    (2 * 86400, "days", 86400),
    (7200, "h", 3600),
    (120, "min", 60),
    (1, "s", 1),
    (0, "ms", 1e-3),
)


def side_by_side(plans: Sequence[Mapping[str, Any]]) -> str:
    """Format plans for the same run, each a `Plan.as_dict()`, as a table with a column for each."""
    columns = list(map(_cells, plans))
    titles = [title for title in columns[0] if any(c[title] != _UNKNOWN for c in columns)]
    blocks = _blocks(titles, [[column[title] for title in titles] for column in columns])
    steps, rows = plans[0]["steps"], plans[0]["batch_size"]
    heading = f"{steps:,} step{'s' * (steps != 1)} of {rows:,} row{'s' * (rows != 1)}"
    return "\n\n".join(filter(None, [heading, *blocks, "\n".join(_notes(plans))]))


def _cells(plan: Mapping[str, Any]) -> dict[str, str]:
    def shown(key: str, show: Callable[[Any], str]) -> str:
        return _UNKNOWN if plan[key] is None else show(plan[key])

    count = "{:,}".format
    return {
        "Machine": plan["machine"],
        "Devices": f"{plan['replicas']} {kind_of(plan['devices'][0])}",
        "Backend": plan["backend"],
        "Strategy": plan["strategy"],
        "Precision": plan["precision"],
        "Micro-batch": shown("micro_batch_size", count),
        "Memory is": "the compiler's" if plan["compiled"] else "an estimate",
        "Memory a device": show_bytes(plan["bytes_per_device"]),
        **{f"  {part}": show_bytes(size) for part, size in plan["memory"].items()},
        **({"  gradients": "in activations"} if plan["compiled"] else {}),
        "Available": shown("device_memory", show_bytes),
        "Fits": shown("fits", lambda fits: "yes" if fits else "no"),
        "Largest whole batch": shown("largest_batch", "about {:,}".format),
        "Time is": shown("seconds", lambda _: "measured" if plan["measured"] else "an estimate"),
        "A step": shown("step_seconds", _time),
        "The run": shown("seconds", _time),
        "Energy": shown("kwh", _energy),
        "Cost": shown("cost", _span),
    }


def _blocks(titles: list[str], columns: list[list[str]]) -> Iterator[str]:
    """Yield the table in blocks, each with as many columns as fit a terminal's width."""

    def width(column: list[str]) -> int:
        return max(map(len, column)) + _GAP

    blocks = [[titles, columns[0]]]
    for column in columns[1:]:
        if sum(map(width, [*blocks[-1], column])) - _GAP > _WIDTH:
            blocks.append([titles])
        blocks[-1].append(column)
    for block in blocks:
        padded = [[cell.ljust(width(column)) for cell in column] for column in block]
        yield "\n".join("".join(row).rstrip() for row in zip(*padded, strict=True))


def _notes(plans: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for note in dict.fromkeys(note for plan in plans for note in plan["notes"]):
        machines = [plan["machine"] for plan in plans if note in plan["notes"]]
        text = note if len(machines) == len(plans) else f"{', '.join(machines)}: {note}"
        yield textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _time(seconds: Sequence[float]) -> str:
    unit, size = next((unit, size) for least, unit, size in _TIME_UNITS if seconds[1] >= least)
    return f"{_span([each / size for each in seconds])} {unit}"


def _energy(kwh: Sequence[float]) -> str:
    return f"{_span(kwh)} kWh" if kwh[1] >= 1 else f"{_span([1000 * each for each in kwh])} Wh"


def _span(ends: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(map(_two_digits, ends)))


def _two_digits(number: float) -> str:
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:.2g}"
