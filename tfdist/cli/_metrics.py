"""A survival run's scores in the form of metrics.json."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.cli._config import SurvivalConfig

if TYPE_CHECKING:
    import pandas as pd

    from tfdist.survival import Curves, Study
    from tfdist.tables.cohort import Cohort


def on_test_rows(config: SurvivalConfig, test: Cohort, curves: Curves) -> dict[str, Any]:
    from tfdist.survival._horizon_scores import horizon_scores
    from tfdist.survival._outcomes import Outcomes
    from tfdist.survival._scores import all_intervals, all_scores

    judged, resamples = (Outcomes.of(test), curves), config.bootstrap or 0
    scores = all_scores(*judged)
    names = [name for name, _ in scores]
    result = _by_name(names, scores.values())
    if resamples:
        intervals = all_intervals(*judged, test.subjects, resamples, config.seed)
        result["intervals"] = _by_name(names, intervals)
    if config.times:
        table = horizon_scores(test, curves, config.times, resamples, config.seed)
        result["horizons"] = list(_horizons(table, "value", ""))
    return result


def of_study(config: SurvivalConfig, study: Study) -> dict[str, Any]:
    scores, at_times = study.scores, study.scores_at(config.times) if config.times else None
    names = scores.index.get_level_values("score")

    def of(column: str, prefix: str) -> dict[str, Any]:
        ends = scores[[f"{prefix}low", f"{prefix}high"]].to_numpy()
        result = _by_name(names, scores[column]) | {"intervals": _by_name(names, ends)}
        if at_times is not None:
            result["horizons"] = list(_horizons(at_times, column, prefix))
        return result

    has_cox = study.cox_curves is not None
    beside = {name: of(name, f"{name}_") if has_cox else None for name in ("cox", "difference")}
    return of("value", "") | beside


def _by_name(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """Group scores by name: a list with a value per cause, or one value if it covers all causes."""
    named: dict[str, Any] = {}
    for name, value in zip(names, map(_or_none, values), strict=True):
        named[name] = value if name == "integrated_brier" else [*named.get(name, ()), value]
    return named


def _horizons(table: pd.DataFrame, column: str, prefix: str) -> Iterator[dict[str, Any]]:
    """Yield an entry for each subgroup, time and cause."""
    from tfdist.survival._horizon_scores import ALL_ROWS

    table = table.reset_index()
    table = table if "subgroup" in table else table.assign(subgroup=ALL_ROWS)
    labels, ends = ["subgroup", "time", "cause", "rows", "cases"], (f"{prefix}low", f"{prefix}high")
    for _, scores in table.groupby(labels, sort=False):
        records = scores.to_dict("records")
        entry = {label: records[0][label] for label in labels}
        entry |= {each["score"]: _or_none(each[column]) for each in records}
        if ends[0] in table:
            entry["intervals"] = {r["score"]: _or_none([r[end] for end in ends]) for r in records}
        yield entry


def _or_none(value: Any) -> Any:
    """Convert a number or an interval for JSON, with None in place of NaN."""
    return None if math.isnan(np.sum(value)) else np.asarray(value).tolist()
