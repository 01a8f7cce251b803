"""Show a run's memory, time and cost, side by side across machines."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from absl import flags

import tfdist
from tfdist.cli import _fit, _user_code
from tfdist.cli._config import ModelConfig, SurvivalConfig, TfdsConfig, find_config, read_config
from tfdist.errors import InputError, warn
from tfdist.hardware.backend import BACKENDS
from tfdist.hardware.catalogue import HERE, load_catalogue
from tfdist.planning.forecast import RunSize
from tfdist.planning.plan import Plans
from tfdist.planning.table import side_by_side
from tfdist.training.planner.query import Query

USAGE = "tfdist plan --config FILE [--hardware NAME] [flags]"

# The flags of `tfdist fit` that say which data there is.
_DATA_FLAGS = {name: flag for name, flag in _fit.OVERRIDES.items() if flag[1].startswith("data.")}
_SIZE_FLAGS = {
    "batch_size": "The global batch.",
    "rows": "The rows of an epoch, if not those of the config or its data.",
    "epochs": "Passes over the rows.",
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, _fit.CONFIG_HELP, flag_values=values)
    machines = f"Machines: kaggle-t4x2,4xV100,{HERE}. Default: this one and the whole catalogue."
    _fit.define_list("hardware", None, machines, flag_values=values)
    price = "Of an hour: 0.35 for every machine, or kaggle-p100=1.5,4xV100=12 for each."
    _fit.define_list("price", None, price, flag_values=values)
    for name, text in _SIZE_FLAGS.items():
        flags.DEFINE_integer(name, None, text, lower_bound=1, flag_values=values)
    compiler = "Ask XLA's CUDA compiler for a GPU's memory. Default: if installed, and quick."
    flags.DEFINE_boolean("compiler", None, compiler, flag_values=values)
    backend = "tensorflow or jax. Default: the one that tfdist.setup() would load."
    flags.DEFINE_enum("backend", None, BACKENDS, backend, flag_values=values)
    cpu_devices = "Take this machine to have so many logical CPU devices."
    flags.DEFINE_integer("cpu_devices", None, cpu_devices, 1, 4096, flag_values=values)
    for name, (define, _, text) in _DATA_FLAGS.items():
        define(name, None, text, flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    if not values.config:
        raise InputError(f"--config is missing. Usage: {USAGE}")
    path = find_config(values.config)
    config = read_config(path, _fit.overrides_given(values, _DATA_FLAGS))
    sizes = config if isinstance(config, ModelConfig) else config.training
    query = Query.checked(
        [HERE, *load_catalogue().machines] if values.hardware is None else values.hardware,
        values.batch_size or sizes.batch_size,
        values.rows or getattr(config, "rows", None),
        values.epochs or sizes.epochs,
        _prices(values.price),
        values.compiler,
    )
    if isinstance(config, ModelConfig):
        plans = _plan_function(config, path, query, values)
    else:
        plans = _plan_task(config, query, values)
    return {"plans": [plan.as_dict() for plan in plans]}


def describe(result: dict[str, Any]) -> str:
    return side_by_side(result["plans"])


def _plan_function(
    config: ModelConfig, path: Path, query: Query, values: flags.FlagValues
) -> Plans:
    if config.model is None:
        raise InputError(f'{path} needs "model", written "file.py:function" or "module:function".')
    tfdist.setup(values.cpu_devices, values.backend)
    from tfdist.training.planner.planning import plan_machines

    function = _user_code.import_function(config.model, os.path.abspath(path.parent), "model")
    with tfdist.lazy():
        model = _user_code.build_model(function, config.model, **config.arguments or {})
    return plan_machines(model, query, config.input_shape)


def _plan_task(
    config: SurvivalConfig | TfdsConfig, query: Query, values: flags.FlagValues
) -> Plans:
    if config.strategy != "auto":
        warn(f'The config names the strategy "{config.strategy}", but plans are for "auto".')
    if isinstance(config, SurvivalConfig) and config.folds:
        warn(f"The config's folds train {config.folds + 1} models, and each plan is for one.")
    config = replace(config, cpu_devices=values.cpu_devices or config.cpu_devices)
    # Imported here so that each task needs only its own extra.
    if isinstance(config, SurvivalConfig):
        from tfdist.cli import _survival_task

        model, example, rows = _survival_task.untrained(config, values.backend)
    else:
        from tfdist.cli import _tfds_task

        model, example, rows = _tfds_task.untrained(config, values.backend)
    from tfdist.training.planner.planning import plan_machines

    rows = values.rows or rows
    batch_size = min(rows, values.batch_size or config.training.batch_size)
    query = replace(query, run=RunSize(batch_size, rows, query.run.epochs))
    return plan_machines(model, query, example=example)


def _prices(given: list[str] | None) -> float | dict[str, float] | None:
    if given is None:
        return None
    pairs = [part.rpartition("=") for part in given]
    try:
        prices = {name: float(number) for name, _, number in pairs}
    except ValueError:
        prices = {}
    if len(prices) == len(pairs) == 1 and "" in prices:
        return prices[""]
    if len(prices) == len(pairs) > 0 and "" not in prices:
        return prices
    raise InputError(
        f'--price is "{",".join(given)}". Pass one number, with a decimal point and no currency, '
        "as in 0.35; or one for each machine, as in kaggle-p100=1.5,4xV100=12."
    )
