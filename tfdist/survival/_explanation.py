"""Permutation importance and partial dependence, in terms of the table's own columns."""

from __future__ import annotations

import math
import numbers
import warnings

import numpy as np
import pandas as pd

from tfdist.errors import InputError, did_you_mean
from tfdist.survival import _scores
from tfdist.survival._fitted import Fitted
from tfdist.survival._outcomes import Outcomes
from tfdist.tables import encoding
from tfdist.tables.cohort import Cohort
from tfdist.tables.table import normalize_name

_GRID_POINTS = 20


def permutation_importance(fitted: Fitted, cohort: Cohort, repeats: int, seed: int) -> pd.DataFrame:
    """Return how much worse each score gets when a column is shuffled: the mean, and its `std`.

    All the inputs that one column is encoded as move together. The columns come in order of the
    rise in the integrated Brier score.
    """
    if not isinstance(repeats, numbers.Integral) or repeats < 1:
        raise InputError(f"repeats is {repeats!r}. Pass a whole number of 1 or more.")
    x, rng = encoding.encode(fitted.features, cohort.features), np.random.default_rng(seed)
    orders = [rng.permutation(len(x)) for _ in range(repeats)]
    causes = dict(enumerate(cohort.coding.causes, start=1))
    keys = [("integrated_brier", "any"), *(("uno", cause) for cause in causes.values())]

    def errors(inputs: np.ndarray) -> np.ndarray:
        judged = Outcomes.of(cohort), fitted.curves_of(inputs)
        concordances = (_scores.or_nan(_scores.uno_of, *judged, number) for number in causes)
        return np.array([_scores.brier_of(*judged), *(1 - each for each in concordances)])

    unshuffled, rises = errors(x), {}
    for feature, inputs in zip(fitted.features, encoding.places(fitted.features), strict=True):
        shuffled, found = x.copy(), []
        for order in orders:
            shuffled[:, inputs] = x[order, inputs]
            found.append(errors(shuffled) - unshuffled)
        rises[feature.name] = np.array(found)
    records = {
        (name, *key): {
            "importance": rise.mean(),
            "std": rise.std(ddof=1) if repeats > 1 else math.nan,
        }
        for name in sorted(rises, key=lambda name: -rises[name][:, 0].mean())
        for key, rise in zip(keys, rises[name].T, strict=True)
    }
    index = pd.MultiIndex.from_tuples(records, names=["column", "score", "cause"])
    return pd.DataFrame(list(records.values()), index)


def partial_dependence(
    fitted: Fitted, rows: pd.DataFrame, column: str, time: float
) -> pd.DataFrame:
    """Return each cause's mean incidence by `time`, with `column` set to each value in turn.

    The values are its categories, or up to 20 from its 5th to its 95th percentile in `rows`.
    """
    names = [feature.name for feature in fitted.features]
    matches = [
        name
        for name in names
        if name == column or normalize_name(name) == normalize_name(str(column))
    ]
    if not matches:
        raise InputError(f'The model has no feature "{column}".{did_you_mean(column, names)}')
    number = names.index(column if column in names else matches[0])
    feature, inputs = fitted.features[number], encoding.places(fitted.features)[number]
    values = _values(feature, rows[feature.name])
    x, means = encoding.encode(fitted.features, rows), []
    with warnings.catch_warnings(action="ignore"):  # encoding the rows has already warned
        encoded = feature.encode(values)
    for value in encoded:
        x[:, inputs] = value
        means.append(fitted.curves_of(x).incidence(time)[:, :, 0].mean(axis=0))
    causes = pd.Index(fitted.coding.causes, name="cause")
    return pd.DataFrame(means, pd.Index(list(values), name=feature.name), causes)


def _values(feature: encoding.Feature, cells: pd.Series) -> pd.Series:
    if isinstance(feature, encoding.Categorical):
        return pd.Series(feature.levels, dtype="category")
    known = cells.dropna()
    if known.empty:
        raise InputError(f'Column "{feature.name}" is empty in these rows. Pass rows that have it.')
    if known.nunique() <= _GRID_POINTS:
        return pd.Series(np.unique(known))
    first, last = known.quantile([0.05, 0.95])
    return pd.Series(np.unique(np.linspace(first, last, _GRID_POINTS)))
