"""Cox regression by lifelines, as the baseline that a report compares DeepHit with."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.exceptions import ConvergenceError

from tfdist.errors import warn
from tfdist.survival._curves import Curves
from tfdist.survival._fitted import Fitted
from tfdist.survival._observed import breslow
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._training import MAX_LINEAR_INPUTS, MAX_LINEAR_ROWS
from tfdist.tables.cohort import Cohort
from tfdist.tables.encoding import encode

# A small ridge penalty, because a category's one-hot columns are collinear.
PENALTY = 0.01


def cox_curves(fitted: Fitted, training: Cohort, new: pd.DataFrame) -> Curves | None:
    """Return curves for `new` from one Cox model per cause, on DeepHit's inputs and bins.

    Warn and return None if there are too many inputs, or a model does not converge.
    """
    training = training[np.random.default_rng(0).permutation(len(training))[:MAX_LINEAR_ROWS]]
    with warnings.catch_warnings(action="ignore"):  # DeepHit's encoding has already warned
        x, new_x = (encode(fitted.features, rows) for rows in (training.features, new))
    if x.shape[1] > MAX_LINEAR_INPUTS:
        warn(f"The table has over {MAX_LINEAR_INPUTS} inputs, so there is no Cox baseline.")
        return None
    varies = np.ptp(x, axis=0) > 0
    x, new_x = (pd.DataFrame(each[:, varies], dtype=float) for each in (x, new_x))
    ends, hazards = np.array(fitted.grid.ends), []
    weights = None if training.weights is None else training.weights / training.weights.mean()
    # To lifelines, a row that enters at 0 is not at risk at 0.
    entry = None if training.entry is None else np.where(training.entry > 0, training.entry, -1)
    given = {"entry": entry, "weights": weights}
    columns = {name: values for name, values in given.items() if values is not None}
    roles = {f"{name}_col": name for name in columns}
    for cause in range(1, len(training.coding.causes) + 1):
        rows = x.assign(duration=training.durations, event=training.events == cause, **columns)
        try:
            with warnings.catch_warnings(action="ignore"):
                cox = CoxPHFitter(penalizer=PENALTY).fit(rows, "duration", "event", **roles)
        except ConvergenceError:
            warn("Cox regression does not converge on this table, so there is no baseline.")
            return None
        risk, new_risk = (cox.predict_partial_hazard(each).to_numpy() for each in (x, new_x))
        # lifelines' own baseline hazard takes every row to be at risk from time 0.
        baseline = breslow(Outcomes.of(training), training.events == cause, risk, ends)
        hazards.append(np.outer(np.diff(baseline, prepend=0), new_risk))
    by_cause = np.stack(hazards, axis=1)
    total = by_cause.sum(axis=1, keepdims=True)
    ending = -np.diff(np.exp(-total.cumsum(axis=0)), axis=0, prepend=1)
    cumulative = np.cumsum(ending * by_cause / np.maximum(total, 1e-300), axis=0)
    return Curves(fitted.grid.edges, np.pad(cumulative, ((1, 0), (0, 0), (0, 0))))
