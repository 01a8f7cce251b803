"""The public functions. Frameworks are imported inside them, so that `setup` can come first."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tfdist.errors import Finding, InputError, TfdistError, findings_of
from tfdist.hardware.backend import configured_backend, load_backend, loaded_backend
from tfdist.hardware.detect import describe_machine, devices_module
from tfdist.hardware.launcher import current_job
from tfdist.planning.backend import choose_backend
from tfdist.planning.job_checks import check_horovod, check_job
from tfdist.planning.machine_checks import check_machine
from tfdist.planning.report import Report

if TYPE_CHECKING:
    import keras

    from tfdist.training.runs.result import CrossValidation

# The splits of a tensorflow-datasets builder that `evaluate` and `predict` read, best first.
_HELD_OUT = ("test", "validation")


Function = TypeVar("Function", bound=Callable[..., Any])


def _through_overrides(function: Function) -> Function:
    """Load the backend, and run the model's own method of this name if it has one."""

    @wraps(function)
    def call(model: keras.Model, *arguments: Any, **keywords: Any) -> Any:
        _load_backend()
        from tfdist.training.overrides import call_through_override

        return call_through_override(function, model, *arguments, **keywords)

    return cast(Function, call)


def setup(cpu_devices: int | None = None, backend: str | None = None) -> None:
    """Prepare this process. Call it before importing Keras or TensorFlow; safe to call twice.

    Under a launcher it pins this rank's GPU and joins the other ranks, so all must call it.

    Args:
        cpu_devices: Make this many logical CPU devices that count as accelerators, to rehearse
            a run on several devices anywhere. Unset, GPUs get memory growth turned on.
        backend: "tensorflow" or "jax". Unset, it is the one that KERAS_BACKEND or keras.json
            names, or else the one that can reach this machine's accelerator.
    """
    if cpu_devices is not None and (type(cpu_devices) is not int or cpu_devices < 1):
        raise InputError(f"cpu_devices is {cpu_devices!r}. Pass a whole number of at least 1.")
    from tfdist.cluster.joining import join

    backend = _load_backend(backend)
    devices_module(backend).configure(cpu_devices)
    join(backend)


def rank() -> int:
    """Return this process's rank in the job, counted from 0. With no launcher it is 0."""
    return current_job().rank


def size() -> int:
    """Return the number of processes in the job. With no launcher it is 1."""
    return current_job().size


def is_chief() -> bool:
    """Return whether this is rank 0, which should save and print. True with no launcher."""
    return rank() == 0


@_through_overrides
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
    resume_anyway: bool | str = False,
    time_limit: float | None = None,
    sharded_input: bool = False,
    compression: str | None = None,
    stall_timeout: float = 300,
    micro_batch_size: int | str = "auto",
) -> keras.callbacks.History:
    """Train `model` on the available hardware, as `model.fit` would on one device.

    The arguments up to `validation_freq` are those of `keras.Model.fit`. `batch_size` is the global
    batch, and `class_weight` may be given for each output: `{"name": {0: 1.0, 1: 5.0}}`.

    Args:
        strategy: "auto", "single", "mirrored", "mesh", "tpu", "horovod", "multi_worker", "sharded",
            "pipeline", or a `tf.distribute.Strategy`.
        seed: Fixes the shuffle order. Unset, the order follows `keras.utils.set_random_seed`.
        checkpoint_dir: A folder for checkpoints. The same call resumes from it, on any hardware.
        checkpoint_every: How often to save a checkpoint: "epoch", or a number of steps.
        resume_from: Another folder of checkpoints to resume from. It is only read.
        resume_anyway: True resumes from a checkpoint even if the data, the model or the call has
            changed. "data" allows only the data to change, as with an unseeded shuffle.
        time_limit: Seconds after which to save a checkpoint and return.
        sharded_input: Under a launcher, True if each rank passes its own rows, and False if every
            rank passes the same data.
        compression: "float16" halves the size of the gradients that ranks exchange.
        stall_timeout: Seconds after which a rank that holds up the others is reported.
        micro_batch_size: How many rows a device works on at once. It changes memory and not the
            result, except that BatchNormalization then takes each micro-batch's statistics.

    Returns:
        Keras's `History`, whose `plan` says what ran, where and why.

    Raises:
        TfdistError: Before the first step, if the model, data or hardware cannot be used.
    """
    from tfdist.training import loop
    from tfdist.training.arguments import Arguments
    from tfdist.training.call import open_call
    from tfdist.training.fitting import prepare_fit

    given = Arguments(
        model=model,
        x=x,
        y=y,
        batch_size=batch_size,
        epochs=epochs,
        verbose=verbose,
        callbacks=callbacks,
        validation_split=validation_split,
        validation_data=validation_data,
        shuffle=shuffle,
        class_weight=class_weight,
        sample_weight=sample_weight,
        initial_epoch=initial_epoch,
        steps_per_epoch=steps_per_epoch,
        validation_steps=validation_steps,
        validation_batch_size=validation_batch_size,
        validation_freq=validation_freq,
        strategy=strategy,
        seed=seed,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        resume_from=resume_from,
        resume_anyway=resume_anyway,
        time_limit=time_limit,
        sharded_input=sharded_input,
        compression=compression,
        stall_timeout=stall_timeout,
        micro_batch_size=micro_batch_size,
    )
    with open_call("fit", given) as call:
        prepared = prepare_fit(call, given)
        if call.verbose != 0:
            print(prepared.training.plan, flush=True)
        if call.verbose != 0 and prepared.resumes_from:
            print(f"tfdist: resuming from {prepared.resumes_from}", flush=True)
        return loop.train(call, prepared)


@_through_overrides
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
    """Return the loss and metrics of `model`, as `model.evaluate` would, on the available hardware.

    Each row counts exactly once. The arguments up to `return_dict` are those of
    `keras.Model.evaluate`, and `batch_size` is the global batch. `strategy`, `sharded_input` and
    `micro_batch_size` are as in `fit`.
    """
    from tfdist.data.batch import Batch
    from tfdist.model.calls import logs_as_list
    from tfdist.model.reading import reading_for
    from tfdist.training import arguments, loop
    from tfdist.training.arguments import Arguments
    from tfdist.training.call import open_call

    given = Arguments(
        model=model,
        x=x,
        y=y,
        batch_size=batch_size,
        verbose=verbose,
        sample_weight=sample_weight,
        steps=steps,
        callbacks=callbacks,
        strategy=strategy,
        sharded_input=sharded_input,
        micro_batch_size=micro_batch_size,
    )
    with open_call("evaluate", given) as call:
        arguments.check_counts(1, batch_size=batch_size)
        arguments.check_counts(-1, steps=steps)
        reading = reading_for(model, "test", None, batch_size, steps, splits=_HELD_OUT)
        source = call.open(Batch(x, y, sample_weight), reading)
        logs = loop.evaluate(call, call.runner("test", source, reading))
    return logs if return_dict else logs_as_list(model, logs)


@_through_overrides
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
    """Return the predictions of `model`, as `model.predict` would, on the available hardware.

    Each row appears exactly once, in order. The arguments up to `callbacks` are those of
    `keras.Model.predict`, and `batch_size` is the global batch. `strategy`, `sharded_input` and
    `micro_batch_size` are as in `fit`.
    """
    from tfdist.data.batch import Batch
    from tfdist.model.reading import reading_for
    from tfdist.training import arguments, loop
    from tfdist.training.arguments import Arguments
    from tfdist.training.call import open_call

    given = Arguments(
        model=model,
        x=x,
        batch_size=batch_size,
        verbose=verbose,
        steps=steps,
        callbacks=callbacks,
        strategy=strategy,
        sharded_input=sharded_input,
        micro_batch_size=micro_batch_size,
    )
    with open_call("predict", given) as call:
        arguments.check_counts(1, batch_size=batch_size)
        arguments.check_counts(-1, steps=steps)
        reading = reading_for(model, "predict", None, batch_size, steps, splits=_HELD_OUT)
        source = call.open(Batch(x), reading)
        return loop.predict(call, call.runner("predict", source, reading), source)


def fit_many(
    runs: Sequence[Mapping[str, Any]],
    *,
    verbose: int | str = "auto",
    max_parallel: int | None = None,
    **fit_arguments: Any,
) -> list[keras.callbacks.History]:
    """Train many models at once. Each device, TPU core, CPU core or rank takes the next run.

    Each run ends with the model that `fit` gives it alone on one device. Under a launcher, every
    rank passes the same runs, and ends with every model.

    Args:
        runs: A dict of `fit`'s arguments for each run, with its own compiled `model` among them.
        verbose: 0 is silent, 2 prints a line for each finished run, and 1 adds a progress bar.
        max_parallel: The most runs that this process trains at once.
        **fit_arguments: Arguments for every run that does not give its own. A `checkpoint_dir`
            gets a folder for each run, and a `time_limit` counts from the start of this call.

    Returns:
        The runs' histories, in order.

    Raises:
        RunsFailed: If any run fails, once the others have finished. It holds their histories.
    """
    _load_backend()
    from tfdist.training.runs.run import runs_from
    from tfdist.training.runs.scheduler import run_all

    def train(_: int, model: keras.Model, **arguments: Any) -> tuple[keras.callbacks.History, None]:
        return fit(model, **arguments), None

    outcomes = run_all(runs_from(runs, fit_arguments, train), verbose, max_parallel)
    return [outcome.history for outcome in outcomes]


def cross_validate(
    build: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    callbacks: Callable[[], Any] | None = None,
    sample_weight: Any = None,
    verbose: int | str = "auto",
    max_parallel: int | None = None,
    **fit_arguments: Any,
) -> CrossValidation:
    """Train a model for each fold, as `fit_many` does, and score it on the fold's held-out rows.

    Held-out rows never steer training. A callback that monitors a validation score gets a random
    part of the fold's training rows: `validation_split` of them, or else 15%.

    Args:
        build: Returns a new compiled model.
        x: The inputs, as arrays or pandas objects, in any nesting that `fit` takes.
        y: The targets, likewise.
        cv: A number of folds, drawn at random by `seed` (0 if unset); a scikit-learn splitter; or
            pairs of training and held-out row numbers.
        groups: A label for each row. Rows with the same label stay on one side of every split.
        callbacks: Returns a new list of callbacks.
        sample_weight: A weight for each row, in training and in the scores.
        verbose: As in `fit_many`.
        max_parallel: As in `fit_many`.
        **fit_arguments: For each fold's `fit`, as in `fit_many`.

    Returns:
        The models, their histories and scores, and the out-of-fold predictions.
    """
    _load_backend()
    from tfdist.data.batch import Batch
    from tfdist.training.runs import cross_validation

    functions, data = cross_validation.Functions(fit, evaluate, predict), Batch(x, y, sample_weight)
    return cross_validation.cross_validate(
        functions, build, data, cv, groups, callbacks, verbose, max_parallel, fit_arguments
    )


def check(model: Any = None, x: Any = None, y: Any = None, **fit_arguments: Any) -> Report:
    """Run the checks that `fit` runs first, and return a report. Train and repair nothing.

    Args:
        model: The model to check. An unbuilt one gets built. With None, only the machine and the
            installed frameworks are checked.
        x: The inputs, as for `fit`. With None, the layers are checked on synthetic rows, if the
            model declares its inputs.
        y: The targets, as for `fit`.
        **fit_arguments: Any other arguments of `fit`.
    """
    strategy = fit_arguments.get("strategy", "auto")
    try:
        _load_backend()
        from tfdist.training.call import hardware_for

        hardware = hardware_for(strategy)
    except TfdistError as error:
        return Report(findings_of(error))
    findings = check_machine(hardware, strategy)
    findings += check_job(hardware, strategy) or check_horovod(hardware)
    from tfdist.training.arguments import Arguments
    from tfdist.training.checking import check_call
    from tfdist.training.overrides import check_through_override

    def check_fit(*arguments: Any, **keywords: Any) -> list[Finding]:
        given = inspect.signature(fit).bind(model, *arguments, **keywords).arguments
        return [] if model is None else check_call(Arguments(**given))

    findings += check_through_override(fit, check_fit, model, x, y, **fit_arguments)
    return Report(tuple(dict.fromkeys(findings)))


def plan(
    model: keras.Model,
    hardware: str | Sequence[str | None] | None = None,
    *,
    batch_size: int = 32,
    rows: int | None = None,
    epochs: int = 1,
    input_shape: Any = None,
    price_per_hour: float | Mapping[str | None, float] | None = None,
    compiler: bool | None = None,
) -> Any:
    """Predict what `fit` would choose, whether the model fits in memory, and its time and cost.

    Args:
        model: The model to plan for. It is not trained.
        hardware: A machine's name, such as "kaggle-t4x2" or "4xV100", whose time is estimated. None
            is the local machine, where a few steps are timed. A list gives a tuple of plans, which
            prints as one table.
        batch_size: The global batch size.
        rows: The number of rows in an epoch. Unset, an epoch is one batch.
        epochs: The number of epochs.
        input_shape: The shape of one row, where the model does not declare it. For several inputs,
            one shape for all that leave a size open, or a list or dict of shapes.
        price_per_hour: The price of the whole machine, in any currency; or a dict of prices by
            machine name.
        compiler: Whether to ask XLA's CUDA compiler how much GPU memory the step needs. Unset, it
            is asked if it is installed and will be quick.

    Returns:
        A `Plan`, with `bytes_per_device`, `fits`, and `seconds` and `cost` as (low, high).
    """
    _load_backend()
    from tfdist.training.planner.planning import plan_machines
    from tfdist.training.planner.query import Query

    query = Query.checked(hardware, batch_size, rows, epochs, price_per_hour, compiler)
    plans = plan_machines(model, query, input_shape)
    return plans if isinstance(hardware, list | tuple) else plans[0]


def lazy() -> AbstractContextManager[None]:
    """Return a context manager in which a model is built without allocating its weights.

    `fit`, `evaluate` and `predict` then create on each device only its part, with the values that
    an ordinary build would have given, unless initializers share a source of random numbers. Any
    other use of a weight creates it on the default device.
    """
    _load_backend()
    from tfdist.model.lazy import lazy

    return lazy()


def load_weights(model: keras.Model, path: Any) -> None:
    """Load weights as `model.load_weights` does, but with one weight in memory at a time.

    A failure changes no weight. A model built under `lazy` stays unallocated: each device reads its
    own part later, from a copy in TMPDIR.

    Args:
        model: A built model.
        path: A local file of Keras weights.
    """
    _load_backend()
    from tfdist.model.loading import load_weights

    load_weights(model, path)


def _load_backend(requested: str | None = None) -> str:
    backend = requested or loaded_backend() or configured_backend()
    backend = backend or choose_backend(describe_machine())
    load_backend(backend)
    return backend
