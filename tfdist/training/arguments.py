"""The arguments of a call, and the checks of them that need no data."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import keras

from tfdist.cluster.team import Team
from tfdist.errors import CheckError, Finding, InputError, warn
from tfdist.model.calls import has_own_step

_LEGACY_KERAS = ("tf_keras.", "tensorflow.python.keras.")
_SHARED = {"batch_size", "epochs", "initial_epoch", "steps", "steps_per_epoch", "shuffle", "seed"}
_SHARED |= {"validation_split", "validation_steps", "validation_batch_size", "validation_freq"}
_SHARED |= {"class_weight", "sharded_input", "compression", "micro_batch_size"}


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments of `tfdist.fit`, `evaluate` or `predict`, as the user gave them."""

    model: keras.Model
    x: Any = None
    y: Any = None
    sample_weight: Any = None
    batch_size: int | None = None
    verbose: int | str = "auto"
    callbacks: Any = None
    strategy: Any = "auto"
    sharded_input: bool = False
    micro_batch_size: int | str = "auto"
    # Only `evaluate` and `predict` take this one.
    steps: int | None = None
    # Only `fit` takes the rest.
    epochs: int = 1
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: bool | str = True
    class_weight: Any = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: int | Collection[int] = 1
    seed: int | None = None
    checkpoint_dir: Any = None
    checkpoint_every: int | str = "epoch"
    resume_from: Any = None
    resume_anyway: bool | str = False
    time_limit: float | None = None
    compression: str | None = None
    stall_timeout: float | None = None


def check_model(model: Any, function: str) -> None:
    if any(kind.__module__.startswith(_LEGACY_KERAS) for kind in type(model).__mro__):
        cause = "The model is from tf_keras, the legacy Keras 2, and tfdist trains Keras 3 models."
        fix = (
            "Build it with `import keras`; if `tf.keras` gave it, run `unset TF_USE_LEGACY_KERAS` "
            "and restart. `new_model.set_weights(old_model.get_weights())` keeps its weights."
        )
        raise CheckError(Finding("legacy-keras", "error", cause, fix))
    if not isinstance(model, keras.Model):
        raise InputError(
            f"The first argument of tfdist.{function} must be a Keras 3 model, but is a "
            f"{type(model).__module__}.{type(model).__name__}. Build the model with `import "
            f"keras`, and call `tfdist.{function}(model, ...)`."
        )
    if function != "predict" and not model.compiled:
        raise InputError(
            "The model is not compiled, so it has no loss or optimizer. Call "
            f"`model.compile(optimizer=..., loss=...)` before `tfdist.{function}`."
        )
    if function == "fit" and model.optimizer is None and not has_own_step(model, "train"):
        raise InputError("The model has no optimizer. Call `model.compile(optimizer=...)` first.")


def check_counts(minimum: int, optional: bool = True, **counts: Any) -> None:
    """Raise InputError unless each count is an integer >= `minimum`, or None if `optional`."""
    for name, count in counts.items():
        whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if not (whole and count >= minimum) and not (optional and count is None):
            raise InputError(
                f"{name} is {count!r}. Pass a whole number of at least {abs(minimum)}."
            )


def verbosity(verbose: int | str, team: Team) -> int | str:
    """Check `verbose`, and return what it means on this rank. Only the chief prints."""
    check_choice("verbose", verbose, "auto", 0, 1, 2)
    if team.rank:
        return 0
    # mpirun poses as a terminal, also when it writes to a file.
    return 2 if verbose == "auto" and team.size > 1 else verbose


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def check_validation(split: Any, frequency: Any) -> None:
    if split and not (isinstance(split, numbers.Real) and 0 < float(split) < 1):
        raise InputError(f"validation_split is {split!r}. Pass a fraction between 0 and 1.")
    if not isinstance(frequency, Collection) or isinstance(frequency, str):
        check_counts(1, optional=False, validation_freq=frequency)


def check_micro_batch_size(size: Any) -> None:
    whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if not (whole and size >= 1) and not (isinstance(size, str) and size == "auto"):
        raise InputError(
            f'micro_batch_size is {size!r}. Pass "auto", or the number of rows that a device '
            "should work on at once."
        )


def stall_timeout(given: Arguments, ranks: int) -> float | None:
    seconds = given.stall_timeout
    if ranks == 1 or seconds is None:
        return None
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InputError(f"stall_timeout is {seconds!r}. Pass a number of seconds above 0.")
    return float(seconds)


def shared_facts(function: str, given: Arguments) -> dict[str, Any]:
    """Return the arguments that must be the same on every rank."""
    facts = {"the function": function}
    facts |= {name: str(value) for name, value in vars(given).items() if name in _SHARED}
    return facts | {"validation_data": "None" if given.validation_data is None else "given"}


def capped(name: str, value: Any, cap: int | None) -> Any:
    """Apply `keras.config.max_epochs` or `max_steps_per_epoch`, Keras's switches for debugging."""
    if cap and (value is None or cap < value):
        warn(f"Limiting {name} to {cap}, as keras.config asks.")
        return cap
    return value
