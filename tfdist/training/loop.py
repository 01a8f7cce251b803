"""The loops of fit, evaluate and predict: Keras's order of events, for every engine."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Container
from typing import Any

import keras
import numpy as np
from keras.callbacks import CallbackList

from tfdist.data.rank_sources import ShardedSource
from tfdist.data.source import Source
from tfdist.errors import warn
from tfdist.hardware.description import is_cpu
from tfdist.model.internals import restored_epoch
from tfdist.planning.decide import with_times
from tfdist.planning.plan import Plan
from tfdist.planning.spent import advise
from tfdist.training.call import Call
from tfdist.training.fitting import Fit
from tfdist.training.loop_hooks import SIGTERM_STATUS, Pause, Paused
from tfdist.training.overrides import has_override, routed
from tfdist.training.progress import Progress
from tfdist.training.runner import Runner, join_outputs


def train(call: Call, fit: Fit) -> keras.callbacks.History:
    model, checkpointer = call.model, fit.checkpointer
    events, progress = _start(call, fit.training, fit.epochs)
    history = model.history
    history.plan = fit.training.plan
    model.stop_training = False
    events.on_train_begin()
    fit.training.rebuild_if_stale()  # now, so that a checkpoint finds the variables that this makes
    first = call.team.from_chief("beginning", int(restored_epoch(model) or fit.initial_epoch))
    at = checkpointer.begin(first)
    with checkpointer.catching_sigterm():
        try:
            going_on = not (at.stage == "begin" and at.stop_training)
            while going_on and at.epoch < fit.epochs:
                going_on = _train_epoch(call, fit, events, progress)
            checkpointer.finish()
        except Paused as paused:
            _pause(call, fit, progress, paused.reason)
    history.plan = fit.training.plan  # running out of memory, or an XLA failure, may replan
    if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and fit.epochs > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    events.on_train_end(at.logs or (at.history[-1][1] if at.history else None))
    call.broadcast_state(fit.training)
    history.plan = _timed_plan(call, fit)
    if history.plan.advice and call.verbose != 0:
        print(f"tfdist: {history.plan.advice}", flush=True)
    return history


def evaluate(call: Call, runner: Runner) -> dict[str, Any]:
    return _test(call.model, runner, *_start(call, runner))


def predict(call: Call, runner: Runner, source: Source) -> Any:
    events, progress = _start(call, runner)
    call.model.stop_predicting = False
    events.on_predict_begin()
    batches = list(runner.results(0, progress))
    progress.finish({})
    events.on_predict_end()
    rows = slice(0 if isinstance(source, ShardedSource) and not source.has_rows else None)

    return keras.tree.map_structure(
        lambda output: output[rows] if isinstance(output, np.ndarray) else output,
        join_outputs(call.engine, batches),
    )


def _train_epoch(call: Call, fit: Fit, events: CallbackList, progress: Progress) -> bool:
    """Run an epoch, or the rest of one. Return whether another may follow."""
    model, training, validation, checkpointer = (
        call.model,
        fit.training,
        fit.validation,
        fit.checkpointer,
    )
    at = checkpointer.at
    training.reset_metrics()
    events.on_epoch_begin(at.epoch)
    checkpointer.epoch_has_begun()
    call.broadcast_state(training)
    progress.begin(at.epoch, at.steps)
    if at.stage == "training":
        at.logs = training.logs(at.epoch, progress, at.steps, at.logs)
    if training.feed.exhausted:
        return False
    logs = dict(at.logs or {})
    if validation and not validation.feed.exhausted and _is_due(at.epoch, fit.validation_freq):
        checkpointer.validation_begins()
        scores = _validate(call, validation, events)
        logs.update({f"val_{name}": value for name, value in scores.items()})
    progress.finish(logs)  # first, so that what callbacks print starts on a line of its own
    events.on_epoch_end(at.epoch, logs)
    checkpointer.epoch_has_ended(logs)
    pause = training.agree()
    last = model.stop_training or at.epoch == fit.epochs
    if pause == Pause.TERMINATED or (pause and not last):
        raise Paused(pause)
    checkpointer.save_epoch(last)
    return not last


def _validate(call: Call, runner: Runner, events: CallbackList) -> dict[str, Any]:
    """Run a validation, through the model's own `evaluate` if it has one, as Keras does."""
    model, stock = call.model, keras.Model.evaluate
    if not has_override(model, "evaluate"):
        return _test(model, runner, events, None)
    given = call.validation_arguments(runner.source)
    given |= {"callbacks": events, "return_dict": True, "_use_cached_eval_dataset": True}
    try:
        inspect.signature(model.evaluate).bind(**given)
    except TypeError:  # the override rejects these arguments, as it would under Keras
        return _test(model, runner, events, None)

    def evaluate(*arguments: Any, _use_cached_eval_dataset: bool = False, **keywords: Any) -> Any:
        if _use_cached_eval_dataset:
            return _test(model, runner, events, None)
        return stock(model, *arguments, **keywords)

    with routed(model, "evaluate", evaluate):
        return dict(model.evaluate(**given))


def _timed_plan(call: Call, fit: Fit) -> Plan:
    training, plan = fit.training, fit.training.plan
    values = sum(math.prod(weight.shape) for weight in call.model.trainable_weights)
    with call.team.stepping(training.step.exchanges):
        a_step = training.step.exchange_seconds(values)
    spent = call.stopwatch.read(a_step and a_step * training.steps_timed)
    steps = sum(runner.steps_timed for runner in (training, fit.validation) if runner)
    rows = plan.rows_a_device(training.source.rows_a_batch)
    return with_times(plan, spent, advise(spent, steps, rows, is_cpu(plan.devices[0])))


def _pause(call: Call, fit: Fit, progress: Progress, reason: Pause) -> None:
    at = fit.checkpointer.at
    fit.checkpointer.save()
    call.team.gather("saving", None)  # a rank that exits first would have the launcher kill all
    if at.stage != "begin":
        progress.finish(at.logs or {})
    where = f"after epoch {at.epoch}"
    if at.stage != "begin":
        where = f"after step {at.steps} of epoch {at.epoch + 1}"
    saved = f"{where} of {fit.epochs}, and is saved. Run the same call again to go on."
    if reason == Pause.OUT_OF_TIME:
        warn(f"Training has reached its time_limit {saved}")
        return
    if call.team.rank == 0:
        print(f"tfdist: SIGTERM has ended training {saved}", file=sys.stderr, flush=True)
    raise SystemExit(SIGTERM_STATUS)


def _start(call: Call, runner: Runner, epochs: int | None = None) -> tuple[CallbackList, Progress]:
    """Start a call, and return its callback list and progress line. Only `fit` passes `epochs`."""
    call.engine.repair()  # only now that no check can refuse the call
    runner.begin()
    call.broadcast_state(runner)
    events = CallbackList(
        list(call.callbacks),
        add_history=epochs is not None,
        model=call.model,
        verbose=call.verbose,
        epochs=1 if epochs is None else epochs,
        steps=runner.steps,
    )
    own_bar = any(isinstance(each, keras.callbacks.ProgbarLogger) for each in call.callbacks)
    return events, Progress(0 if own_bar else call.verbose, runner.steps, epochs)


def _test(
    model: keras.Model, runner: Runner, events: CallbackList, progress: Progress | None
) -> dict[str, Any]:
    runner.begin()
    runner.feed.rewind()
    model.stop_evaluating = False
    events.on_test_begin()
    runner.reset_metrics()
    try:
        logs = runner.logs(0, progress)
    except Paused:
        events.on_test_end({})  # SwapEMAWeights restores the weights here
        raise
    if runner.feed.exhausted:
        logs = {}  # metrics that saw no rows read 0, which would pass for the best loss yet
    if progress:
        progress.finish(logs)
    events.on_test_end(logs)
    return logs


def _is_due(epoch: int, frequency: int | Container[int]) -> bool:
    return (
        epoch + 1 in frequency if isinstance(frequency, Container) else (epoch + 1) % frequency == 0
    )
