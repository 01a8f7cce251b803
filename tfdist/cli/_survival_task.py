"""Train DeepHit on a table, and score it.

Keras is imported inside the functions, after the table is read: a mistake in the table is then
reported at once, and `tfdist.setup` still comes first.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.cli import _run_checkpoints, _training
from tfdist.cli._config import EXAMPLE_TABLE, SurvivalConfig, TableData
from tfdist.errors import InputError, TfdistWarning, warn
from tfdist.tables.cohort import Cohort, Roles, read_cohort
from tfdist.tables.encoding import learn_encoding
from tfdist.tables.files import read_table
from tfdist.tables.split import PARTS, TEST, assign_parts
from tfdist.tables.table import Table, from_frame, label

if TYPE_CHECKING:
    from tfdist.survival import Curves


def train(config: SurvivalConfig, checkpoints: Path) -> _training.Trained:
    with _noting_warnings() as cautions:
        cohort, parts = read_subjects(config.data, config.seed)
        training, validation, test = (cohort[parts == part] for part in PARTS)
        if np.ptp(test.durations) == 0:
            raise InputError(f"Every {TEST} row has the same duration, so no score is defined.")
        _check_times(config, training, test)
        rows = {part: int((parts == part).sum()) for part in PARTS}
        print(
            f"Data: {config.data.path}; {cohort.reading}; features: {cohort.features.shape[1]}; "
            f"split: {', '.join(f'{count:,} {part}' for part, count in rows.items())}"
        )

        _training.start(config)
        from tfdist.cli import _report
        from tfdist.survival import _cox, _settings
        from tfdist.survival import _training as fitting

        chosen = _chosen(config)
        settings = _settings.Settings(**chosen, seed=config.seed, strategy=config.strategy)
        try:
            fitted, history = fitting.train(
                settings, training, validation, checkpoint_dir=checkpoints
            )
        except fitting.Diverged:
            _run_checkpoints.discard(checkpoints)
            raise
        curves = fitted.curves(test.features, config.strategy)
        cox = _cox.cox_curves(fitted, training, test.features)
        metrics = {
            **_score(config, test, curves),
            "cox": None if cox is None else _score(config, test, cox),
            "causes": cohort.coding.causes,
            "rows": rows,
            "epochs": len(fitted.history["loss"]),
            "plan": history.plan.headline,
        }
        for cause, score in zip(cohort.coding.causes, metrics["c_td"], strict=True):
            if score is None:
                warn(f"No test row outlasts an event of cause {cause}, so it has no concordance.")
    report = _report.render(config, fitted, test, curves, metrics, history.plan, cautions)
    manifest = {**fitted.manifest, "settings": {**chosen, "seed": config.seed}}
    return _training.Trained(fitted.model, metrics, manifest, report)


def untrained(config: SurvivalConfig, backend: str | None) -> tuple[Any, Any, int]:
    """The model that `train` hands to `tfdist.fit`, its training rows, and their number."""
    cohort, parts = read_subjects(config.data, config.seed)
    training, validation, _ = (cohort[parts == part] for part in PARTS)
    _training.start(config, backend)
    from tfdist.data.batch import Batch
    from tfdist.survival import _members, _settings
    from tfdist.survival import _training as fitting
    from tfdist.survival._grid import TimeGrid

    settings = _settings.Settings(**_chosen(config), seed=config.seed)
    settings.check()
    grid = TimeGrid.from_outcomes(training.durations, training.events, settings.max_bins)
    seen, _ = fitting._share_out(settings, learn_encoding(training.features), training, validation)
    model = _members.Members(fitting._build(settings, seen, grid, len(cohort.coding.causes)))
    model.compile(
        fitting._optimizer(settings), _members.MembersLoss(settings.alpha, settings.sigma)
    )
    return model, Batch(seen.x, seen.targets(grid)), len(seen.x)


def _check_times(config: SurvivalConfig, training: Cohort, test: Cohort) -> None:
    if config.data.subgroups and not config.times:
        raise InputError("--subgroups breaks down the scores at --times. Pass --times too.")
    end = min(training.durations.max(), test.durations.max())
    if late := [time for time in config.times if time >= end]:
        raise InputError(
            f"--times has {late[0]:g}, but the training or the test rows are followed only to "
            f"{end:g}. Pass times below that, in the unit of the durations."
        )


def _chosen(config: SurvivalConfig) -> dict[str, Any]:
    sections = config.model, config.loss, config.optimizer, config.training
    return {name: value for section in sections for name, value in vars(section).items()}


def read_subjects(data: TableData, seed: int) -> tuple[Cohort, np.ndarray]:
    """The subjects, and the part that each of them belongs to."""
    given = {key: value for key, value in vars(data).items() if key not in ("path", "sheet")}
    given["na"] = list(map(label, data.na))
    roles = Roles(**given)
    table = _open(data, roles)
    cohort = read_cohort(table, roles)
    outcomes = cohort.events, cohort.subjects, cohort.coding.causes
    return cohort, assign_parts(table, data.split, *outcomes, seed)


def _open(data: TableData, roles: Roles) -> Table:
    if data.path != EXAMPLE_TABLE:
        return read_table(Path(data.path), list(roles.named.values()), data.sheet)
    from lifelines.datasets import load_gbsg2

    # Despite its name, "cens" is 1 for an event.
    frame = load_gbsg2().rename(columns={"time": "duration", "cens": "event"})
    return from_frame(frame, "The example table (no --data)", from_file=True)


def _score(config: SurvivalConfig, test: Cohort, curves: Curves) -> dict[str, Any]:
    """A list with one value a cause, or one value for any cause. None where it is undefined."""
    from tfdist.survival._scores import all_intervals, all_scores

    def by_name(values: Any) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for (name, cause), value in zip(scores, values, strict=True):
            value = _or_none(value)
            named[name] = value if cause is None else [*named.get(name, ()), value]
        return named

    judged = test.durations, test.events, curves
    scores = all_scores(*judged)
    result = by_name(scores.values())
    if config.bootstrap:
        intervals = all_intervals(*judged, test.subjects, config.bootstrap, config.seed)
        result["intervals"] = by_name(intervals)
    if config.times:
        result["horizons"] = list(_score_horizons(config, test, curves))
    return result


def _score_horizons(
    config: SurvivalConfig, test: Cohort, curves: Curves
) -> Iterator[dict[str, Any]]:
    """An entry for each subgroup, time and cause."""
    from tfdist.survival._horizon_scores import horizon_scores

    times = sorted(set(map(float, config.times)))
    table = horizon_scores(test, curves, times, config.bootstrap or 0, config.seed).reset_index()
    labels = ["subgroup", "time", "cause", "rows", "cases"]
    for _, scores in table.groupby(labels, sort=False):
        records = scores.to_dict("records")
        entry = {label: records[0][label] for label in labels}
        entry |= {each["score"]: _or_none(each["value"]) for each in records}
        if config.bootstrap:
            entry["intervals"] = {
                each["score"]: _or_none([each["low"], each["high"]]) for each in records
            }
        yield entry


def _or_none(value: Any) -> Any:
    """A number or an interval as JSON, which has no NaN."""
    return None if math.isnan(np.sum(value)) else np.asarray(value).tolist()


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """They are still shown. The report repeats them for readers who did not see the run."""
    noted, show = [], warnings.showwarning

    def note(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is TfdistWarning:
            noted.append(str(message))
        show(message, category, *place, **more)

    warnings.showwarning = note
    try:
        yield noted
    finally:
        warnings.showwarning = show
