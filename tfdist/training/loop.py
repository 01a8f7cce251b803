"""The loops of fit, evaluate and predict: Keras's order of events, for every engine."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import keras
from keras.callbacks import CallbackList

from tfdist.model.internals import restored_epoch
from tfdist.training.call import Call
from tfdist.training.progress import Progress
from tfdist.training.runner import Runner


def train(
    call: Call,
    training: Runner,
    validation: Runner | None,
    initial_epoch: int,
    epochs: int,
    validation_freq: int | Container[int],
) -> keras.callbacks.History:
    model = call.model
    events, progress = _start(call, training, epochs)
    history = model.history
    history.plan = training.step.plan
    model.stop_training = False
    events.on_train_begin()
    logs = None
    for epoch in range(restored_epoch(model) or initial_epoch, epochs):
        training.step.reset_metrics()
        events.on_epoch_begin(epoch)
        progress.begin(epoch)
        epoch_logs = training.logs(epoch, progress)
        history.plan = training.step.plan  # XLA may have failed on the first step
        if training.feed.exhausted:
            break
        logs = dict(epoch_logs)
        if validation and not validation.feed.exhausted and _is_due(epoch, validation_freq):
            scores = _test(model, validation, events, None)
            logs.update({f"val_{name}": value for name, value in scores.items()})
        progress.finish(logs)  # first, so that what callbacks print starts on a line of its own
        events.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and epochs > 0:
        model.optimizer.finalize_variable_values(model.trainable_weights)
    events.on_train_end(logs)
    return history


def evaluate(call: Call, runner: Runner) -> dict[str, Any]:
    return _test(call.model, runner, *_start(call, runner))


def predict(call: Call, runner: Runner) -> Any:
    events, progress = _start(call, runner)
    call.model.stop_predicting = False
    events.on_predict_begin()
    batches = list(runner.results(0, progress))
    progress.finish({})
    events.on_predict_end()
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else call.engine.concatenate(parts), *batches
    )


def _start(call: Call, runner: Runner, epochs: int | None = None) -> tuple[CallbackList, Progress]:
    """`epochs` is given for training only."""
    call.engine.repair()  # only now that no check can refuse the call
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
    runner.feed.rewind()
    model.stop_evaluating = False
    events.on_test_begin()
    runner.step.reset_metrics()
    logs = runner.logs(0, progress)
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
