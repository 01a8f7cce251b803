"""Translating the estimator's arguments into column roles, and reading a frame by them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import tfdist
from tfdist.errors import InputError
from tfdist.tables.cohort import Cohort, Roles, read_cohort
from tfdist.tables.subjects import read_ids
from tfdist.tables.table import from_frame, label

# So many groups may be subjects, and are enough to hold some out for early stopping too.
_FEWEST_SUBJECTS = 25


def roles_from(duration: str | None, event: str, **given: Any) -> Roles:
    lists = {name: listed(given.get(name)) for name in ("censored", "categorical", "drop")}
    codes = {"causes": _causes(given.get("causes")), "na": _missing_codes(given.get("na"))}
    given |= lists | codes
    return Roles("duration" if duration is None else duration, event, **given)


def read_and_report(frame: pd.DataFrame, roles: Roles, verbose: Any) -> Cohort:
    """Read the cohort from a frame and, if `verbose`, print how it was interpreted."""
    cohort = read_cohort(from_frame(frame), roles)
    if verbose and tfdist.is_chief():
        print(f"Data: {cohort.reading}")
    return cohort


def read_in_groups(
    frame: pd.DataFrame, roles: Roles, group: str | None, verbose: Any
) -> tuple[Cohort, np.ndarray]:
    """Read the subjects, and number each row's group. With no `group`, each subject is one."""
    if group is None or roles.id == group:
        cohort = read_and_report(frame, roles, verbose)
        return cohort, cohort.subjects
    table = from_frame(frame)
    groups = pd.factorize(read_ids(table, table.find(group, "Check group.")))[0]
    if roles.id is None and groups.max() + 1 >= _FEWEST_SUBJECTS:
        return read_and_report(frame, replace(roles, id=group), verbose), groups
    cohort = read_and_report(frame, replace(roles, drop=[*roles.drop, group]), verbose)
    if pd.Series(groups).groupby(cohort.subjects).nunique().max() > 1:
        raise InputError(
            f'A subject of "{roles.id}" has rows in two groups of "{group}", so no fold can hold '
            "either out whole. Put each subject in one group, or leave out group."
        )
    return cohort, groups


def listed(values: Any) -> list[Any]:
    return list(values) if pd.api.types.is_list_like(values) else [] if values is None else [values]


def _causes(causes: Any) -> list[Any]:
    if not isinstance(causes, Mapping):
        return listed(causes)
    return [(name, listed(values) or [name]) for name, values in causes.items()]


def _missing_codes(na: Any) -> list[str]:
    """Return the codes for missing values in the command line's form: "code" or "column=code"."""
    if not isinstance(na, Mapping):
        return list(map(label, listed(na)))
    return [f"{name}={label(code)}" for name, codes in na.items() for code in listed(codes) or [""]]
