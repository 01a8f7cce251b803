"""The scores at each horizon, for each cause and subgroup, as one table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._curves import Curves, as_times
from tfdist.survival._horizon import Horizon
from tfdist.survival._outcomes import Outcomes
from tfdist.tables.cohort import Cohort

SCORES = "auc", "brier", "observed_over_expected", "calibration_slope"
LEVELS = "subgroup", "time", "cause", "score"
ALL_ROWS = "(all)"


def horizon_of(cohort: Cohort, curves: Curves, cause: int, time: float) -> Horizon:
    predicted = curves.incidence(time)[:, cause - 1, 0]
    return Horizon(incidence=predicted, time=time, cause=cause, **Outcomes.of(cohort).arguments)


def horizon_scores(
    cohort: Cohort, curves: Curves, times: ArrayLike, resamples: int, seed: int
) -> pd.DataFrame:
    """Return a table with a row for each subgroup, time, cause and score.

    The columns are `rows`, `cases`, `value` and, with `resamples`, `low` and `high`. A score that a
    subgroup's rows cannot give is NaN.
    """
    outcomes, tables = Outcomes.of(cohort), {}
    for key, rows, cause, counts in cells(cohort, times):
        score = partial(values, time=key[1], cause=cause)
        columns = outcomes[rows], curves.incidence(key[1])[rows, cause - 1, 0]
        found: dict[str, Any] = {"value": score(*columns)}
        if resamples:
            found["low"], found["high"] = bootstrap_interval(
                score, *columns, resamples=resamples, seed=seed, groups=cohort[rows].subjects
            )
        tables[key] = pd.DataFrame(counts | found, SCORES)
    table = pd.concat(tables, names=LEVELS)
    return table.droplevel("subgroup") if cohort.subgroups is None else table


def cells(
    cohort: Cohort, times: ArrayLike
) -> Iterator[tuple[tuple[str, float, Any], np.ndarray, int, dict[str, int]]]:
    """Yield each (subgroup, time, cause), with its rows, the cause's number, and their counts."""
    at, end = np.unique(as_times(times)), cohort.durations.max()
    if not (at.size and at[0] > 0 and at[-1] < end):
        raise InputError(
            f"times is {times!r}, and these rows are followed to {end:g}. Pass times above "
            "0 and below that, in the unit of the durations."
        )
    groups = {ALL_ROWS: np.arange(len(cohort))}
    for name in () if cohort.subgroups is None else sorted(set(cohort.subgroups)):
        groups[name] = np.flatnonzero(cohort.subgroups == name)
    causes = list(enumerate(cohort.coding.causes, start=1))
    for (group, rows), time, (number, cause) in product(groups.items(), at.tolist(), causes):
        cases = np.count_nonzero((cohort.events[rows] == number) & (cohort.durations[rows] <= time))
        yield (group, time, cause), rows, number, {"rows": len(rows), "cases": int(cases)}


def values(outcomes: Outcomes, predicted: np.ndarray, time: float, cause: int) -> list[float]:
    """Return the `SCORES`, or NaN for each if these rows are not followed at that time."""
    try:
        horizon = Horizon(incidence=predicted, time=time, cause=cause, **outcomes.arguments)
    except InputError:
        return [math.nan] * len(SCORES)
    return [getattr(horizon, name) for name in SCORES]
