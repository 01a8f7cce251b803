"""The keys of a config file, with their defaults and limits, and how one is read."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from tfdist.cli._schema import Rule, build
from tfdist.deephit_settings import Monitor, Settings
from tfdist.errors import InputError, did_you_mean
from tfdist.yaml_file import read_yaml

EXAMPLE_TABLE = "lifelines:gbsg2"

Count = Annotated[int, Rule(lambda n: n >= 1, "a whole number of 1 or more")]
Size = Annotated[int, Rule(lambda n: 1 <= n <= 4096, "a whole number from 1 to 4096")]
Seed = Annotated[int, Rule(lambda n: 0 <= n < 2**31, "a whole number from 0 to 2147483647")]
Members = Annotated[int, Rule(lambda n: 1 <= n <= 100, "a whole number from 1 to 100")]
Folds = Annotated[int, Rule(lambda n: 2 <= n <= 20, "a whole number from 2 to 20")]
Positive = Annotated[float, Rule(lambda x: x > 0, "a number above 0")]
NotNegative = Annotated[float, Rule(lambda x: x >= 0, "a number of 0 or more")]
Share = Annotated[float, Rule(lambda x: 0 <= x <= 1, "a number from 0 to 1")]
Rate = Annotated[float, Rule(lambda x: 0 <= x < 1, "a number from 0 to below 1")]
Name = Annotated[str, Rule(lambda s: bool(s.strip()), "a name (quoted, if it is not plain text)")]
Function = Annotated[
    str, Rule(lambda s: bool(re.fullmatch(r"\w+(\.\w+)*:\w+", s)), 'written "module:function"')
]
FileOrFunction = Annotated[
    str,
    Rule(
        lambda s: bool(re.fullmatch(r"(\w+(\.\w+)*|[^\0]+\.py):\w+", s)),
        'written "file.py:function" or "module:function"',
    ),
]


@dataclass(frozen=True)
class TrainingConfig:
    epochs: Count = Settings.epochs
    batch_size: Count = Settings.batch_size
    patience: Count | None = Settings.patience


@dataclass(frozen=True)
class SurvivalTraining(TrainingConfig):
    monitor: Monitor = Settings.monitor


@dataclass(frozen=True)
class TableData:
    path: Name = EXAMPLE_TABLE
    duration: Name = "duration"
    event: Name = "event"
    start: Name | None = None
    end: Name | None = None
    entry: Name | None = None
    weights: Name | None = None
    censored: list[Name | int] = field(default_factory=list)
    causes: list[Name | int] = field(default_factory=list)
    na: list[Name | float] = field(default_factory=list)
    split: Name | None = None
    id: Name | None = None
    subgroups: Name | None = None
    drop: list[Name] = field(default_factory=list)
    categorical: list[Name] = field(default_factory=list)
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: Name | None = None


@dataclass(frozen=True)
class DeepHitModel:
    members: Members = Settings.members
    max_bins: Size = Settings.max_bins
    shared_units: list[Size] = field(default_factory=lambda: list(Settings.shared_units))
    head_units: list[Size] = field(default_factory=lambda: list(Settings.head_units))
    dropout: Rate = Settings.dropout
    time_basis: Size = Settings.time_basis


@dataclass(frozen=True)
class Loss:
    alpha: Share = Settings.alpha
    sigma: Positive = Settings.sigma


@dataclass(frozen=True)
class Optimizer:
    learning_rate: Positive = Settings.learning_rate
    weight_decay: NotNegative = Settings.weight_decay


@dataclass(frozen=True)
class TfdsData:
    name: Name | None = None
    path: Name | None = None
    download: bool = False
    inputs: Name | None = None
    target: Name | None = None
    train_split: Name = "train[:90%]"
    validation_split: Name | None = "train[90%:]"
    test_split: Name = "test"


@dataclass(frozen=True)
class OwnModel:
    function: Function | None = None
    folder: Name = "."
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    task: str = "survival"
    seed: Seed = 0
    strategy: Name = "auto"
    cpu_devices: Size | None = None
    training: TrainingConfig = TrainingConfig()


@dataclass(frozen=True)
class SurvivalConfig(Config):
    data: TableData = TableData()
    model: DeepHitModel = DeepHitModel()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    training: SurvivalTraining = SurvivalTraining()
    folds: Folds | None = None
    times: list[Positive] = field(default_factory=list)
    bootstrap: (
        Annotated[int, Rule(lambda n: 2 <= n <= 10_000, "a whole number from 2 to 10000")] | None
    ) = None


@dataclass(frozen=True)
class TfdsConfig(Config):
    data: TfdsData = TfdsData()
    model: OwnModel = OwnModel()


@dataclass(frozen=True)
class ModelConfig:
    """A model with no data, for `tfdist plan`."""

    task: str = "model"
    model: FileOrFunction | None = None
    arguments: dict[str, Any] | None = None
    input_shape: list[Count] | list[list[Count]] | dict[str, Any] | None = None
    batch_size: Count = 32
    rows: Count | None = None
    epochs: Count = 1


AnyConfig = SurvivalConfig | TfdsConfig | ModelConfig
TASKS: dict[str, type[AnyConfig]] = {
    "survival": SurvivalConfig,
    "tfds": TfdsConfig,
    "model": ModelConfig,
}


def find_config(given: str) -> Path:
    """Return the path of a config file, or of a bundled one such as "deephit" or "gpt/124m"."""
    path, package = Path(os.path.expanduser(given)), Path(__file__).parents[1]
    if path.is_file():
        return path
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    bundled = {each.relative_to(folder).as_posix(): each for each in sorted(folder.rglob("*.yaml"))}
    if found := bundled.get(f"{given}.yaml"):
        return found
    names = [name.removesuffix(".yaml") for name in bundled]
    raise InputError(
        f"There is no config file {path}.{did_you_mean(path.stem, names)} Name a file, or a "
        f"bundled config: {', '.join(names)}. To write your own, start from "
        f"{folder / 'deephit.yaml'}."
    )


def read_config(path: Path, overrides: Mapping[str, tuple[str, object]]) -> AnyConfig:
    """Read and check a config file, and apply the command line's overrides.

    `overrides` maps a dotted key to the flag that sets it and the flag's value.
    """
    given = read_yaml(path, "config", "configs/deephit.yaml")
    task = given.get("task", "survival")
    if "task" not in given and isinstance(given.get("model"), str):
        raise InputError(f'{path} names a function as its "model". Add the line "task: model".')
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(
            f'{path}: "task" must be one of {", ".join(TASKS)}; got {task!r}.'
            + did_you_mean(task, TASKS)
        )
    # The file is checked alone first, so that a flag never hides a mistake in it.
    given = dataclasses.asdict(build(TASKS[task], given, lambda key: f'{path}: "{key}"'))
    for key, (flag, value) in overrides.items():
        section, _, name = key.rpartition(".")
        keys = given.get(section, {}) if section else given
        if name not in keys:
            raise InputError(f'{flag} does not apply to {path}, whose task is "{task}".')
        keys[name] = value
    if "data.duration" in overrides and isinstance(given["data"].get("start"), str):
        if "data.start" in overrides:
            raise InputError(
                "--start and --end stand in place of --duration. Pass one or the other."
            )
        given["data"] |= {"start": None, "end": None}
    config = build(TASKS[task], given, lambda key: overrides[key][0])
    if isinstance(config, ModelConfig):
        return config

    # Absolute paths keep the resolved config usable from the run folder.
    data_base = Path() if "data.path" in overrides else path.parent
    if config.data.path not in (None, EXAMPLE_TABLE):
        given["data"]["path"] = _absolute(given["data"]["path"], data_base)
    if isinstance(config, TfdsConfig):
        given["model"]["folder"] = _absolute(config.model.folder, path.parent)
    return build(TASKS[task], given, str)


def _absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))
