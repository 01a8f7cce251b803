"""All that `fit` does before its first step. `check` does the same, and stops there."""

from __future__ import annotations

import random
from types import SimpleNamespace

from tfdist.data.batch import Batch
from tfdist.data.sources import open_source, open_split
from tfdist.model.reading import reading_for
from tfdist.training import arguments
from tfdist.training.call import Call
from tfdist.training.runner import Runner


def prepare_fit(given: SimpleNamespace) -> tuple[Call, Runner, Runner | None]:
    """`given` has every argument of `tfdist.fit`. Returns the call, training and validation."""
    _check_arguments(given)
    model, seed = given.model, given.seed
    call = Call(
        model, "fit", given.strategy, given.callbacks, given.verbose, given.micro_batch_size
    )
    if seed is None:
        seed = random.getrandbits(32) if given.shuffle else 0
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
        source, held_out = open_split(data, given.validation_split, reading, held_out_reading)
    else:
        source = open_source(data, reading)
    if given.validation_data is not None:
        held_out = open_source(Batch.unpack(given.validation_data), held_out_reading)

    training = call.runner("train", source, reading)
    return call, training, call.runner("test", held_out, held_out_reading) if held_out else None


def _check_arguments(given: SimpleNamespace) -> None:
    def counts(*names: str) -> dict[str, int | None]:
        return {name: getattr(given, name) for name in names}

    arguments.refuse_unreleased(
        checkpoint_dir=given.checkpoint_dir is not None,
        checkpoint_every=given.checkpoint_every != "epoch",
        resume_from=given.resume_from is not None,
        time_limit=given.time_limit is not None,
    )
    arguments.check_counts(0, False, **counts("epochs", "initial_epoch"))
    arguments.check_counts(0, seed=given.seed)
    arguments.check_counts(1, True, **counts("batch_size", "validation_batch_size"))
    # To Keras, 0 or -1 steps means all of them.
    arguments.check_counts(-1, True, **counts("steps_per_epoch", "validation_steps"))
    arguments.check_choice("shuffle", given.shuffle, True, False, None, "batch")
    arguments.check_choice("compression", given.compression, None, "float16")
    arguments.check_validation(given.validation_split, given.validation_freq)
