"""Everything that `fit` does before its first step. `check` does the same, and stops there."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Container
from dataclasses import dataclass

import keras

from tfdist.data.batch import Batch
from tfdist.engines.workers import current_worker
from tfdist.model.reading import reading_for
from tfdist.training import arguments
from tfdist.training.arguments import Arguments
from tfdist.training.call import Call
from tfdist.training.checkpoints.checkpointer import Checkpointer
from tfdist.training.checkpoints.identity import identify
from tfdist.training.checkpoints.resuming import open_storage, require_same_run
from tfdist.training.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A prepared call of `fit`, ready for the training loop."""

    training: Runner
    validation: Runner | None
    checkpointer: Checkpointer
    initial_epoch: int
    epochs: int
    validation_freq: int | Container[int]
    resumes_from: str


def prepare_fit(call: Call, given: Arguments) -> Fit:
    """Open the data and the checkpoints, and make the training and validation steps."""
    began, model, seed = time.monotonic(), given.model, given.seed
    _check_arguments(given)
    storage = open_storage(given, call.team, call.at_end)
    if seed is None:
        worker = current_worker()
        seed = 0 if not given.shuffle else worker.seed if worker else random.getrandbits(32)
        seed = storage.saved["identity"]["seed"] if storage.saved else seed
    seed = call.team.from_chief("choosing a seed", int(seed))
    reading = reading_for(
        model,
        "train",
        given.class_weight,
        given.batch_size,
        given.steps_per_epoch,
        shuffle=given.shuffle,
        seed=seed,
    )
    held_out_reading = reading_for(
        model,
        "test",
        batch_size=given.validation_batch_size or given.batch_size,
        steps=given.validation_steps,
        splits=("validation", "test"),
        prefix="validation ",
    )
    data, held_out = Batch(given.x, given.y, given.sample_weight), None
    if given.validation_split and given.validation_data is None:
        source, held_out = call.open_split(data, given.validation_split, reading, held_out_reading)
    else:
        source = call.open(data, reading)
    if given.validation_data is not None:
        held_out = call.open(Batch.unpack(given.validation_data), held_out_reading)

    kept = storage.saves or storage.saved is not None
    epochs = arguments.capped("epochs", given.epochs, keras.config.max_epochs())
    # A saved run may be resumed for more epochs, so it must compile and round as a long one does.
    training = call.runner("train", source, reading, kept, one_epoch=epochs == 1 and not kept)
    validation = call.runner("test", held_out, held_out_reading) if held_out else None
    identity = identify(call, given, seed, (training, validation), storage.saved) if kept else {}
    if storage.saved:
        identity = require_same_run(storage, identity, epochs)
    deadline = began + given.time_limit if given.time_limit is not None else math.inf
    return Fit(
        training=training,
        validation=validation,
        checkpointer=Checkpointer(call, (training, validation), storage, identity, deadline),
        initial_epoch=given.initial_epoch,
        epochs=epochs,
        validation_freq=given.validation_freq,
        resumes_from=storage.source,
    )


def _check_arguments(given: Arguments) -> None:
    def counts(*names: str) -> dict[str, int | None]:
        return {name: getattr(given, name) for name in names}

    arguments.check_counts(0, False, **counts("epochs", "initial_epoch"))
    arguments.check_counts(0, seed=given.seed)
    arguments.check_counts(1, True, **counts("batch_size", "validation_batch_size"))
    # To Keras, 0 or -1 steps means all of them.
    arguments.check_counts(-1, True, **counts("steps_per_epoch", "validation_steps"))
    arguments.check_choice("shuffle", given.shuffle, True, False, None, "batch")
    arguments.check_choice("compression", given.compression, None, "float16")
    arguments.check_validation(given.validation_split, given.validation_freq)
