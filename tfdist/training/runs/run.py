"""One of many runs, and the checks that the runs cannot disturb one another."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import keras

from tfdist.data.sources import changes_when_read
from tfdist.errors import InputError, TfdistError, did_you_mean
from tfdist.model.calls import single_metrics
from tfdist.model.internals import all_layers, metrics_to_compile
from tfdist.model.state import state_of
from tfdist.training.arguments import Arguments, check_counts, check_model
from tfdist.training.callbacks import flatten_callbacks
from tfdist.training.overrides import has_override

# `fit_many` gives each run one device, so these do not apply.
_FOR_SEVERAL_DEVICES = {"strategy", "sharded_input", "compression", "stall_timeout"}
_PATHS_OF_CALLBACKS = ("backup_dir", "filename", "filepath", "log_dir")
_FIT_ARGUMENTS = {each.name for each in fields(Arguments)} - _FOR_SEVERAL_DEVICES - {"steps"}


@dataclass(frozen=True)
class Run:
    model: keras.Model
    # For `fit`, without the model.
    arguments: Mapping[str, Any]
    # Trains with `arguments`. Returns the history, and any plain data that the caller wants.
    work: Callable[..., tuple[keras.callbacks.History, Any]]
    # When its `time_limit` starts to count, if that is not when the run itself starts.
    clock_started: float | None = None

    def train(self) -> tuple[keras.callbacks.History, Any]:
        arguments = {"verbose": 0, **self.arguments}
        limit = arguments.get("time_limit")
        if self.clock_started is not None and isinstance(limit, int | float) and limit > 0:
            arguments["time_limit"] = max(self.clock_started + limit - time.monotonic(), 1e-9)
        return self.work(self.model, **arguments)


def runs_from(runs: Any, shared: Mapping[str, Any], work: Callable[..., Any]) -> list[Run]:
    """Check the dicts that the user gave, and add to each the arguments that all share.

    `work` trains a run. It gets the run's index, its model and its arguments.
    """
    if not isinstance(runs, Sequence) or not all(isinstance(run, Mapping) for run in runs):
        raise InputError(
            "runs must be a list of dicts of fit's arguments, as in "
            '`[{"model": model, "x": x, "y": y}, ...]`.'
        )
    began, made = time.monotonic(), []
    saved = set()
    if shared.get("resume_from") is not None:
        found = Path(shared["resume_from"]).expanduser().glob("run-*/checkpoint-*.tfdist")
        saved = {path.parent.name for path in found}
    for index, own in enumerate(runs):
        arguments = {**shared, **own}
        if shared.get("checkpoint_dir") is not None and "checkpoint_dir" not in own:
            arguments["checkpoint_dir"] = Path(shared["checkpoint_dir"], f"run-{index}")
        if shared.get("resume_from") is not None and "resume_from" not in own:
            never_saved = saved and f"run-{index}" not in saved
            earlier = Path(shared["resume_from"], f"run-{index}")
            arguments["resume_from"] = None if never_saved else earlier
        try:
            _check(arguments)
        except TfdistError as error:
            raise InputError(f"Run {index}: {error}") from error
        clock_started = None if "time_limit" in own else began
        made.append(Run(arguments.pop("model"), arguments, partial(work, index), clock_started))
    return made


def shared_variables(runs: Sequence[Run]) -> set[int]:
    """Return the ids of frozen variables that several runs read.

    Raises:
        InputError: If two runs share something that a run changes.
    """
    owners: dict[Any, int] = {}
    shared = set()
    for index, run in enumerate(runs):
        for key, what, fix in _changed_by(run):
            if owners.setdefault(key, index) != index:
                raise InputError(
                    f"Runs {owners[key]} and {index} share {what}, which each would change under "
                    f"the other. {fix}"
                )
        for variable in _frozen(run.model):
            if owners.setdefault(id(variable), index) != index:
                shared.add(id(variable))
    return shared


def _check(arguments: Mapping[str, Any]) -> None:
    if "model" not in arguments:
        raise InputError('It has no "model". Give each run a compiled model of its own.')
    check_model(arguments["model"], "fit")
    check_counts(0, seed=arguments.get("seed"))
    flatten_callbacks(arguments.get("callbacks"))
    for name in sorted(arguments.keys() - _FIT_ARGUMENTS):
        if name in _FOR_SEVERAL_DEVICES:
            if (name, arguments[name]) not in (("strategy", "auto"), ("strategy", "single")):
                raise InputError(f"Each run gets one device, so leave out {name}.")
        elif not has_override(arguments["model"], "fit"):
            raise InputError(f'fit has no argument "{name}".{did_you_mean(name, _FIT_ARGUMENTS)}')


def _frozen(model: keras.Model) -> list[keras.Variable]:
    constant = (each for each in all_layers(model) if not each.trainable or hasattr(each, "adapt"))
    return [weight for layer in constant for weight in layer.weights if not weight.trainable]


def _changed_by(run: Run) -> Iterator[tuple[Any, str, str]]:
    """Yield a key for each thing that the run changes, with its name and the fix for sharing it."""
    model, arguments, own = run.model, run.arguments, "Make a new one for each run."
    yield id(model), "one model", own
    if model.optimizer is not None:
        yield id(model.optimizer), "one optimizer", own
    for metric in [*single_metrics(model), *metrics_to_compile(model)]:
        if isinstance(metric, keras.Metric):
            yield id(metric), f'the metric "{metric.name}"', own
    for layer in all_layers(model):
        if not layer.built and layer is not model:  # its variables are yet to come
            yield id(layer), f'the layer "{layer.name}"', own
    frozen = set(map(id, _frozen(model)))
    for variable in state_of(model, "train").values():
        if id(variable) not in frozen:
            yield (
                id(variable),
                f'the variable "{variable.path}"',
                "Make its layer anew for each run.",
            )
    for callback in flatten_callbacks(arguments.get("callbacks")):
        yield id(callback), f"one {type(callback).__name__}", own
        for path in (getattr(callback, name, None) for name in _PATHS_OF_CALLBACKS):
            if isinstance(path, str | os.PathLike):
                fix = "Put a number in each one's path, for example from an itertools.count()."
                yield os.path.realpath(path), f"the path of a {type(callback).__name__}", fix
    for name in ("x", "validation_data"):
        if changes_when_read(arguments.get(name)):
            yield id(arguments[name]), f"one {type(arguments[name]).__name__} as {name}", own
    if (folder := arguments.get("checkpoint_dir")) is not None:
        yield os.path.realpath(folder), "one checkpoint_dir", "Pass it to the call, not in a run."
