"""The checked arguments of `tfdist.plan`. No framework is imported, so mistakes fail fast."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfdist.errors import InputError, did_you_mean
from tfdist.hardware.catalogue import HERE, Catalogue, Machine, load_catalogue
from tfdist.planning.forecast import RunSize

# A larger number is a typo, and arithmetic on it may overflow.
_MOST = 10**15


@dataclass(frozen=True)
class Query:
    catalogue: Catalogue
    # By name. None is this machine.
    machines: dict[str, Machine | None]
    prices: dict[str, float]
    run: RunSize
    # Whether to ask the CUDA compiler. None asks where it is installed and will be quick.
    compiler: bool | None = None

    @classmethod
    def checked(
        cls,
        hardware: Any,
        batch_size: Any,
        rows: Any,
        epochs: Any,
        price: Any,
        compiler: Any = None,
    ) -> Query:
        if not isinstance(compiler, bool | None):
            raise InputError(f"compiler is {compiler!r}. Pass True, False or None.")
        catalogue = load_catalogue()
        names = hardware if isinstance(hardware, list | tuple) else [hardware]
        if not names:
            raise InputError(f'hardware names no machine. Pass one, or "{HERE}" for this one.')
        machines = dict(_find(name, catalogue) for name in names)
        batch_size = _count("batch_size", batch_size)
        rows = batch_size if rows is None else _count("rows", rows)
        run = RunSize(min(batch_size, rows), rows, _count("epochs", epochs))
        return cls(catalogue, machines, _prices(price, list(machines), catalogue), run, compiler)


def _find(name: Any, catalogue: Catalogue) -> tuple[str, Machine | None]:
    if not isinstance(name, str | None):
        raise InputError(
            f'hardware is {name!r}. Pass a name such as "kaggle-t4x2", None for this machine, '
            "or a list of these."
        )
    if name is None or name.strip().casefold() == HERE:
        return HERE, None
    machine = catalogue.find(name)
    return machine.name, machine


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InputError(f"{name} is {value!r}. Pass a whole number of at least 1.")
    if int(value) > _MOST:
        raise InputError(f"{name} is {value}. Pass at most {_MOST:,}.")
    return int(value)


def _prices(price: Any, machines: list[str], catalogue: Catalogue) -> dict[str, float]:
    if price is None:
        return {}
    prices = {}
    for key, value in (
        price if isinstance(price, Mapping) else dict.fromkeys(machines, price)
    ).items():
        name, _ = _find(key, catalogue)
        if name not in machines:
            raise InputError(
                f'price_per_hour names "{name}", which is not being planned.'
                f"{did_you_mean(name, machines)} Name one of: {', '.join(machines)}."
            )
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and 0 <= float(value) <= _MOST):
            raise InputError(f"price_per_hour is {value!r}. Pass a number from 0 to {_MOST:,}.")
        prices[name] = float(value)
    return prices
