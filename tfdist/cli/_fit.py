"""Train a model from a config file, and write a run folder."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
from pathlib import Path
from typing import Any

import yaml
from absl import flags

import tfdist
from tfdist import run_folder
from tfdist.cli import _run_checkpoints
from tfdist.cli._config import ModelConfig, SurvivalConfig, find_config, read_config
from tfdist.errors import Diverged, InputError

USAGE = "tfdist fit --config FILE --out FOLDER [flags]"
CONFIG_HELP = "A YAML file, or a bundled one by name, such as deephit. Flags override it."
NA_HELP = "Codes for a missing feature, in any column or in one: 999,Unknown,stage=9"


def define_list(
    name: str, default: None, text: str, flag_values: flags.FlagValues, kind: type = str
) -> None:
    """Define a list flag that accumulates when repeated. absl's own keeps only the last value."""

    class Growing(flags.Flag):
        def _parse(self, argument: Any) -> Any:
            parts: list[Any] = [self.value or (), self.parser.parse(argument)]
            try:
                return [kind(value) for part in parts for value in part]
            except ValueError:
                raise flags.IllegalFlagValueError(
                    f'--{name} is "{argument}". It must list numbers, such as 365,1825'
                ) from None

    flag = Growing(flags.ListParser(), flags.CsvListSerializer(","), name, default, text)
    flags.DEFINE_flag(flag, flag_values)


def define_numbers(name: str, default: None, text: str, flag_values: flags.FlagValues) -> None:
    define_list(name, default, text, flag_values, float)


# Flag: (absl definition, the config key that it overrides, help).
OVERRIDES: dict[str, tuple[Any, str, str]] = {
    "data": (
        flags.DEFINE_string,
        "data.path",
        "A table (CSV, TSV, Excel, Parquet), or a TFDS folder.",
    ),
    "duration": (flags.DEFINE_string, "data.duration", "Column of times to event or censoring."),
    "event": (
        flags.DEFINE_string,
        "data.event",
        "Column of outcomes: 0 or a cause, yes or no, or names.",
    ),
    "start": (flags.DEFINE_string, "data.start", "Column of first dates, in place of --duration."),
    "end": (flags.DEFINE_string, "data.end", "Column of the dates of the event or of censoring."),
    "entry": (flags.DEFINE_string, "data.entry", "Column of the times when observation began."),
    "weights": (flags.DEFINE_string, "data.weights", "Column of weights for the rows."),
    "censored": (define_list, "data.censored", "Outcomes that mean censored: alive,lost"),
    "causes": (define_list, "data.causes", "Competing causes, by name: relapse,death=dead+died"),
    "na": (define_list, "data.na", NA_HELP),
    "id": (flags.DEFINE_string, "data.id", "Column of subjects; a subject's rows stay together."),
    "drop": (define_list, "data.drop", "Columns to leave out: a,b"),
    "sheet": (
        flags.DEFINE_string,
        "data.sheet",
        "The sheet of a workbook, where several would do.",
    ),
    "date_order": (
        flags.DEFINE_string,
        "data.date_order",
        "dmy, mdy or ymd, where no date shows it.",
    ),
    "split": (flags.DEFINE_string, "data.split", "Column of train, val or test. Default: by seed."),
    "categorical": (define_list, "data.categorical", "Columns to read as categories: a,b"),
    "decimal": (
        flags.DEFINE_string,
        "data.decimal",
        '"." or ",", where the table does not show it.',
    ),
    "download": (flags.DEFINE_bool, "data.download", "Let TFDS fetch a data set that is missing."),
    "folds": (flags.DEFINE_integer, "folds", "Cross-validate in this many folds, beside Cox."),
    "bootstrap": (
        flags.DEFINE_integer,
        "bootstrap",
        "Resamples, for an interval round each score.",
    ),
    "times": (define_numbers, "times", "Horizons at which to score each cause: 365,1825"),
    "subgroups": (flags.DEFINE_string, "data.subgroups", "Column to break those scores down by."),
    "epochs": (flags.DEFINE_integer, "training.epochs", "The most epochs to train for."),
    "seed": (flags.DEFINE_integer, "seed", "Fixes the split, the first weights and the shuffle."),
    "strategy": (flags.DEFINE_string, "strategy", "As in tfdist.fit: auto, single, mirrored, ..."),
    "cpu_devices": (flags.DEFINE_integer, "cpu_devices", "Train on this many logical CPU devices."),
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, CONFIG_HELP, flag_values=values)
    flags.DEFINE_string(
        "out", None, "The run folder to write, resume or replace.", flag_values=values
    )
    for name, (define, _, text) in OVERRIDES.items():
        define(name, None, text, flag_values=values)


def overrides_given(
    values: flags.FlagValues, known: dict[str, tuple[Any, str, str]]
) -> dict[str, tuple[str, object]]:
    return {
        key: (f"--{name}", values[name].value)
        for name, (_, key, _) in known.items()
        if values[name].value is not None
    }


def run(values: flags.FlagValues) -> dict[str, Any]:
    for name in ("config", "out"):
        if not values[name].value:
            raise InputError(f"--{name} is missing. Usage: {USAGE}")
    path = find_config(values.config)
    config = read_config(path, overrides_given(values, OVERRIDES))
    if isinstance(config, ModelConfig):
        raise InputError(
            f'{path} has the task "model", which names no data. Pass it to `tfdist plan`, and '
            "train the model with `tfdist.fit` in Python."
        )
    out = Path(os.path.expanduser(values.out))
    run_folder.check_destination(out)
    checkpoints = _run_checkpoints.checkpoints_for(out, config)

    # Imported here so that each task needs only its own extra.
    task = "_survival_task" if isinstance(config, SurvivalConfig) else "_tfds_task"
    try:
        trained = importlib.import_module(f"tfdist.cli.{task}").train(config, checkpoints)
    except Diverged:
        _run_checkpoints.discard(checkpoints)
        raise
    if tfdist.is_chief():
        resolved = yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)
        texts = {
            run_folder.METRICS: json.dumps(trained.metrics, indent=2) + "\n",
            run_folder.CONFIG: resolved,
            **({run_folder.REPORT: trained.report} if trained.report else {}),
        }
        run_folder.write(out, config.task, trained.model, trained.manifest, texts)
        _run_checkpoints.discard(checkpoints)
    return {**trained.metrics, "out": str(out)}


def describe(result: dict[str, Any]) -> str:
    if "c_td" in result:
        label = "c_td" if len(result["c_td"]) == 1 else "c_td, by cause"
        titles = {"c_td": f"concordance ({label})", "integrated_brier": "integrated Brier score"}
        if len(result["c_td"]) > 1:
            titles = {"uno": "competing-risks concordance (uno, by cause)", **titles}
        cox, kind = result["cox"], "Cross-validated" if "folds" in result else "Test"
        scores = [
            f"{kind} {title}: {_figures(result[name])}"
            + (f" (Cox regression: {_figures(cox[name])})" if cox else "")
            for name, title in titles.items()
        ]
        if difference := result.get("difference"):
            scores += [
                f"Difference from Cox regression in {title}: {_with_intervals(difference, name)}"
                for name, title in titles.items()
            ]
        scores += [
            f"At time {at['time']:g}, cause {at['cause']}: AUC {_figures(at['auc'])}, Brier score "
            f"{_figures(at['brier'])}, observed/expected {_figures(at['observed_over_expected'])}, "
            f"calibration slope {_figures(at['calibration_slope'])}"
            for at in result.get("horizons", ())
            if at["subgroup"] == result["horizons"][0]["subgroup"]  # all rows come first
        ]
    else:
        scores = [
            f"Test {name}: {'undefined' if value is None else format(value, '.4g')}"
            for name, value in result["test"].items()
        ]
    return "\n".join([*scores, f"Saved the run in {result['out']}"])


def _with_intervals(scores: dict[str, Any], name: str) -> str:
    values, intervals = scores[name], scores["intervals"][name]
    pairs = (
        zip(values, intervals, strict=True) if isinstance(values, list) else [(values, intervals)]
    )
    return ", ".join(
        _figures(value) + (f" (95% interval {ends[0]:.3f} to {ends[1]:.3f})" if ends else "")
        for value, ends in pairs
    )


def _figures(score: Any) -> str:
    values = score if isinstance(score, list) else [score]
    return ", ".join("undefined" if value is None else f"{value:.3f}" for value in values)
