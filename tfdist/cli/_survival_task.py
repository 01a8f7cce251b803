"""Train DeepHit on a table, and score it.

Keras is imported inside the functions, after the table is read: a mistake in the table is then
reported at once, and `tfdist.setup` still comes first.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.cli import _metrics, _training
from tfdist.cli._config import EXAMPLE_TABLE, SurvivalConfig, TableData
from tfdist.errors import InputError, TfdistWarning, warn
from tfdist.tables.cohort import Cohort, Roles, read_cohort
from tfdist.tables.files import read_table
from tfdist.tables.split import PARTS, TEST, assign_parts
from tfdist.tables.table import Table, from_frame, label

if TYPE_CHECKING:
    from tfdist.cli._report import ReportData
    from tfdist.survival import DeepHitEstimator


def train(config: SurvivalConfig, checkpoints: Path) -> _training.Trained:
    with _noting_warnings() as cautions:
        estimator, judged, metrics = (_study if config.folds else _hold_out)(config, checkpoints)
        fitted, plan = estimator._fitted, estimator.plan_
        metrics |= {
            "causes": fitted.coding.causes,
            "epochs": len(fitted.history["loss"]),
            # A rank has no plan for a model that another rank trained.
            "plan": plan.headline if plan else "tfdist: on another rank",
        }
        for cause, score in zip(fitted.coding.causes, metrics["c_td"], strict=True):
            if score is None:
                warn(f"No test row outlasts an event of cause {cause}, so it has no concordance.")
    from tfdist.cli import _report

    report = _report.render(config, fitted, judged, metrics, plan, cautions)
    manifest = {**fitted.manifest, "settings": {**_chosen(config), "seed": config.seed}}
    return _training.Trained(fitted.model, metrics, manifest, report)


def untrained(config: SurvivalConfig, backend: str | None) -> tuple[Any, Any, int]:
    """Return the model that `train` would fit, its training data, and the number of rows."""
    cohort, parts = read_subjects(config.data, config.seed)
    training, validation, _ = (cohort[parts == part] for part in PARTS)
    estimator = _estimator(config, backend)
    from tfdist.data.batch import Batch
    from tfdist.survival._training import Training, grid_for

    given = Training(estimator, training, validation, grid_for(estimator, training)).fit_arguments()
    return given["model"], Batch(given["x"], given["y"]), len(given["x"])


def _hold_out(config: SurvivalConfig, checkpoints: Path) -> tuple[Any, ReportData, dict[str, Any]]:
    cohort, parts = read_subjects(config.data, config.seed)
    training, validation, test = (cohort[parts == part] for part in PARTS)
    _check_times(config, training, test)
    rows = {part: int((parts == part).sum()) for part in PARTS}
    split = ", ".join(f"{count:,} {part}" for part, count in rows.items())
    _announce(config, cohort, f"split: {split}")
    estimator = _estimator(config)._fit_cohort(training, validation, checkpoint_dir=checkpoints)
    from tfdist.cli._report import ReportData
    from tfdist.survival._cox import cox_curves

    fitted = estimator._fitted
    curves = fitted.curves(test.features, config.strategy)
    cox = cox_curves(fitted, training, test.features)
    of_cox = None if cox is None else _metrics.on_test_rows(config, test, cox)
    metrics = _metrics.on_test_rows(config, test, curves) | {"cox": of_cox, "rows": rows}
    return estimator, ReportData(test, curves, fitted, test), metrics


def _study(config: SurvivalConfig, checkpoints: Path) -> tuple[Any, ReportData, dict[str, Any]]:
    if config.data.split or config.bootstrap:
        raise InputError(
            "--folds makes its own splits and intervals. Leave out --split and --bootstrap."
        )
    _, cohort = _read(config.data)
    _check_times(config, cohort, cohort)
    _announce(config, cohort, f"run 0 trains on all rows, and the others on {config.folds} folds")
    estimator = _estimator(config)
    study = estimator._study_cohort(cohort, config.folds or 0, checkpoint_dir=checkpoints)
    from tfdist.cli._report import ReportData

    judged = ReportData(cohort, study.curves, study._first_fold_model, cohort[study.folds == 0])
    sizes = {"folds": config.folds, "rows": {"all": len(cohort)}}
    return estimator, judged, _metrics.of_study(config, study) | sizes


def _estimator(config: SurvivalConfig, backend: str | None = None) -> DeepHitEstimator:
    _training.start(config, backend)
    from tfdist.survival import DeepHitEstimator

    return DeepHitEstimator(**_chosen(config), seed=config.seed, strategy=config.strategy)


def _announce(config: SurvivalConfig, cohort: Cohort, how: str) -> None:
    print(f"Data: {config.data.path}; {cohort.reading}; {how}")


def _check_times(config: SurvivalConfig, training: Cohort, test: Cohort) -> None:
    if np.ptp(test.durations) == 0:
        raise InputError(f"Every {TEST} row has the same duration, so no score is defined.")
    if config.data.subgroups and not config.times:
        raise InputError("--subgroups breaks down the scores at --times. Pass --times too.")
    begin = 0 if test.entry is None else test.entry.min()
    if early := [time for time in config.times if time < begin]:
        raise InputError(f"--times has {early[0]:g}, but no test row enters before {begin:g}.")
    end = min(training.durations.max(), test.durations.max())
    if late := [time for time in config.times if time >= end]:
        raise InputError(
            f"--times has {late[0]:g}, but the training or the test rows are followed only to "
            f"{training.spell(end)}. Pass times below that, in the same unit."
        )


def _chosen(config: SurvivalConfig) -> dict[str, Any]:
    sections = config.model, config.loss, config.optimizer, config.training
    return {name: value for section in sections for name, value in vars(section).items()}


def read_subjects(data: TableData, seed: int) -> tuple[Cohort, np.ndarray]:
    """Return the cohort, and whether each row is for training, validation or test."""
    table, cohort = _read(data)
    outcomes = cohort.events, cohort.subjects, cohort.coding.causes
    return cohort, assign_parts(table, data.split, *outcomes, seed)


def _read(data: TableData) -> tuple[Table, Cohort]:
    given = {key: value for key, value in vars(data).items() if key not in ("path", "sheet")}
    given["na"] = list(map(label, data.na))
    roles = Roles(**given)
    table = _open(data, roles)
    return table, read_cohort(table, roles)


def _open(data: TableData, roles: Roles) -> Table:
    if data.path != EXAMPLE_TABLE:
        return read_table(Path(data.path), list(roles.named.values()), data.sheet)
    from lifelines.datasets import load_gbsg2

    # Despite its name, "cens" is 1 for an event.
    frame = load_gbsg2().rename(columns={"time": "duration", "cens": "event"})
    return from_frame(frame, "The example table (no --data)", from_file=True)


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Yield a list that collects tfdist's warnings for the report. They are still shown."""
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
