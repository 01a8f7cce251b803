"""The public functions. Frameworks are imported inside them, so that `setup` can come first."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from tfdist.errors import InputError
from tfdist.hardware.backend import load_backend
from tfdist.hardware.launcher import current_job

if TYPE_CHECKING:
    import keras


def setup(cpu_devices: int | None = None, backend: str | None = None) -> None:
    """Prepare this process. Optional, and safe to call twice; call it before building a model.

    Args:
        cpu_devices: Make this many logical CPU devices that count as accelerators, to rehearse
            a run on several devices anywhere. Unset, GPUs get memory growth turned on.
        backend: The Keras backend to load; "tensorflow" is the only one in this release.
    """
    if cpu_devices is not None and (type(cpu_devices) is not int or cpu_devices < 1):
        raise InputError(f"cpu_devices is {cpu_devices!r}. Pass a whole number of at least 1.")
    load_backend(backend)
    from tfdist.hardware.devices import configure_devices

    configure_devices(cpu_devices)


def rank() -> int:
    """This process's number in the job; 0 with no launcher."""
    return current_job().rank


def size() -> int:
    """The number of processes in the job; 1 with no launcher."""
    return current_job().size


def is_chief() -> bool:
    """Whether this is the process that should save and print; True with no launcher."""
    return rank() == 0


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    *,
    strategy: Any = "auto",
    seed: int | None = None,
    checkpoint_dir: Any = None,
    checkpoint_every: int | str = "epoch",
    resume_from: Any = None,
    time_limit: float | None = None,
    sharded_input: bool = False,
    compression: str | None = None,
    stall_timeout: float = 300,
    micro_batch_size: int | str = "auto",
) -> keras.callbacks.History:
    """Train `model` as `model.fit` would on one device, on the hardware that is there.

    The arguments up to `validation_freq` are those of `keras.Model.fit`. `batch_size` is the
    global batch, and `class_weight` may be given for each output: `{"name": {0: 1.0, 1: 5.0}}`.

    Args:
        strategy: "auto", "single", "mirrored", or a `tf.distribute.Strategy` over local devices.
        seed: Fixes the shuffle order. Unset, that follows `keras.utils.set_random_seed`.
        sharded_input, compression, stall_timeout: For jobs of several processes. They change
            nothing in one.
        checkpoint_dir, checkpoint_every, resume_from, time_limit, micro_batch_size: Reserved.
            Any value but the default is refused.

    Returns:
        Keras's `History`, whose `plan` says what ran, where and why.

    Raises:
        TfdistError: Before the first step, if the model, data or hardware cannot be used.
    """
    load_backend()
    import keras

    from tfdist.data.batch import Batch
    from tfdist.data.sources import open_source, open_split
    from tfdist.model.reading import reading_for
    from tfdist.training import arguments, loop
    from tfdist.training.call import Call

    arguments.refuse_unreleased(
        checkpoint_dir=checkpoint_dir is not None,
        checkpoint_every=checkpoint_every != "epoch",
        resume_from=resume_from is not None,
        time_limit=time_limit is not None,
    )
    arguments.check_counts(0, optional=False, epochs=epochs, initial_epoch=initial_epoch)
    arguments.check_counts(0, seed=seed)
    arguments.check_counts(1, batch_size=batch_size, validation_batch_size=validation_batch_size)
    # To Keras, 0 or -1 steps means all of them.
    arguments.check_counts(-1, steps_per_epoch=steps_per_epoch, validation_steps=validation_steps)
    arguments.check_choice("shuffle", shuffle, True, False, None, "batch")
    arguments.check_choice("compression", compression, None, "float16")
    arguments.check_validation(validation_split, validation_freq)
    call = Call(model, "fit", strategy, callbacks, verbose, micro_batch_size)

    if seed is None:
        seed = random.getrandbits(32) if shuffle else 0
    reading = reading_for(
        model, "train", class_weight, batch_size, steps_per_epoch, shuffle=shuffle, seed=seed
    )
    held_out_reading = reading_for(
        model,
        "test",
        batch_size=validation_batch_size or batch_size,
        steps=validation_steps,
        splits=("validation", "test"),
        prefix="validation ",
    )
    data, held_out = Batch(x, y, sample_weight), None
    if validation_split and validation_data is None:
        source, held_out = open_split(data, validation_split, reading, held_out_reading)
    else:
        source = open_source(data, reading)
    if validation_data is not None:
        held_out = open_source(Batch.unpack(validation_data), held_out_reading)

    training = call.runner("train", source, reading)
    validation = call.runner("test", held_out, held_out_reading) if held_out else None
    if verbose != 0:
        print(training.step.plan, flush=True)
    epochs = arguments.capped("epochs", epochs, keras.config.max_epochs())
    return loop.train(call, training, validation, initial_epoch, epochs, validation_freq)


def evaluate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    strategy: Any = "auto",
    sharded_input: bool = False,
    micro_batch_size: int | str = "auto",
) -> Any:
    """`model.evaluate` on the hardware that is there. Each row counts once. See `fit`."""
    load_backend()
    from tfdist.data.batch import Batch
    from tfdist.data.sources import open_source
    from tfdist.model.calls import results_in_order
    from tfdist.model.reading import reading_for
    from tfdist.training import arguments, loop
    from tfdist.training.call import Call

    arguments.check_counts(1, batch_size=batch_size)
    arguments.check_counts(-1, steps=steps)
    call = Call(model, "evaluate", strategy, callbacks, verbose, micro_batch_size)
    reading = reading_for(model, "test", None, batch_size, steps, splits=("test", "validation"))
    runner = call.runner("test", open_source(Batch(x, y, sample_weight), reading), reading)
    logs = loop.evaluate(call, runner)
    return logs if return_dict else results_in_order(model, logs)


def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    strategy: Any = "auto",
    sharded_input: bool = False,
    micro_batch_size: int | str = "auto",
) -> Any:
    """`model.predict` on the hardware that is there: each row once, in order. See `fit`."""
    load_backend()
    from tfdist.data.batch import Batch
    from tfdist.data.sources import open_source
    from tfdist.model.reading import reading_for
    from tfdist.training import arguments, loop
    from tfdist.training.call import Call

    arguments.check_counts(1, batch_size=batch_size)
    arguments.check_counts(-1, steps=steps)
    call = Call(model, "predict", strategy, callbacks, verbose, micro_batch_size)
    reading = reading_for(model, "predict", None, batch_size, steps, splits=("test", "validation"))
    return loop.predict(call, call.runner("predict", open_source(Batch(x), reading), reading))
