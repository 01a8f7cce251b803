"""The scores at each horizon, for each cause and subgroup, as one table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._curves import Curves
from tfdist.survival._horizon import Horizon
from tfdist.tables.cohort import Cohort

SCORES = "auc", "brier", "observed_over_expected", "calibration_slope"
ALL_ROWS = "(all)"


def horizon_of(cohort: Cohort, curves: Curves, cause: int, time: float) -> Horizon:
    predicted = curves.incidence(time)[:, cause - 1, 0]
    return Horizon(cohort.durations, cohort.events, predicted, time, cause=cause)


def horizon_scores(
    cohort: Cohort, curves: Curves, times: Sequence[float], resamples: int, seed: int
) -> pd.DataFrame:
    """A row for each subgroup, time, cause and score. NaN where a subgroup's rows cannot give one.

    The columns are `rows`, `cases`, `value` and, with `resamples`, `low` and `high`.
    """
    groups = {ALL_ROWS: np.ones(len(cohort), bool)}
    if cohort.subgroups is not None:
        groups |= {name: cohort.subgroups == name for name in sorted(set(cohort.subgroups))}
    records, causes = {}, list(enumerate(cohort.coding.causes, start=1))
    for (group, rows), time, (number, cause) in itertools.product(groups.items(), times, causes):
        part, score = cohort[rows], partial(_values, time=time, cause=number)
        columns = part.durations, part.events, curves.incidence(time)[rows, number - 1, 0]
        found: dict[str, Any] = {"value": score(*columns)}
        if resamples:
            found["low"], found["high"] = bootstrap_interval(
                score, *columns, resamples=resamples, seed=seed, groups=part.subjects
            )
        cases = np.count_nonzero((part.events == number) & (part.durations <= time))
        for index, name in enumerate(SCORES):
            figures = {key: values[index] for key, values in found.items()}
            records[group, time, cause, name] = {"rows": len(part), "cases": cases, **figures}
    levels = ["subgroup", "time", "cause", "score"]
    return pd.DataFrame(list(records.values()), pd.MultiIndex.from_tuples(records, names=levels))


def _values(
    durations: np.ndarray, events: np.ndarray, predicted: np.ndarray, time: float, cause: int
) -> list[float]:
    if durations.max() <= time:
        return [math.nan] * len(SCORES)
    horizon = Horizon(durations, events, predicted, time, cause=cause)
    return [getattr(horizon, name) for name in SCORES]
