"""Finding the callbacks that need Python at every batch. The rest allow a compiled loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from tfdist.cluster.team import Team
from tfdist.data.feed import CallbackPoints
from tfdist.errors import InputError
from tfdist.model.calls import Mode
from tfdist.model.internals import profiles_batches

# Their batch hooks give the same result when called once after each run of steps. TerminateOnNaN
# can be among them because the device ends the run at the step whose loss is not finite.
_SAFE_TO_CALL_ONCE_PER_RUN = (keras.callbacks.TerminateOnNaN, keras.callbacks.ProgbarLogger)
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
# Callbacks from these packages change neither the data nor what the step computes.
_LIBRARIES = ("keras.", "tfdist.")
_WRITERS = {"ModelCheckpoint", "CSVLogger", "TensorBoard", "BackupAndRestore", "OrbaxCheckpoint"}
_WRITERS |= {"ProgbarLogger", "RemoteMonitor"}


def writes_output(callback: Callback) -> bool:
    """Return whether the callback is or extends a Keras writer, which only the chief should run."""
    kinds = type(callback).__mro__
    return any(kind.__name__ in _WRITERS and kind.__module__.startswith("keras.") for kind in kinds)


def flatten_callbacks(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    flat = keras.tree.flatten(callbacks) if callbacks else []
    for callback in flat:
        if not isinstance(callback, Callback):
            raise InputError(
                f"callbacks holds {callback!r}, which is not a keras.callbacks.Callback. Pass "
                "instances, as in callbacks=[keras.callbacks.EarlyStopping()]."
            )
    return flat


class BatchHooks:
    """The callbacks' batch hooks for one mode, and what the callbacks require of the loop."""

    def __init__(self, callbacks: Sequence[Callback], mode: Mode, team: Team) -> None:
        self._mode = mode
        begin, end = ([f"on_{mode}_batch_{edge}"] for edge in ("begin", "end"))
        if mode == "train":
            begin, end = [*begin, "on_batch_begin"], [*end, "on_batch_end"]
        owners = [(callback, _hook_owners(callback, begin + end)) for callback in callbacks]
        self._callbacks = [
            callback
            for callback, classes in owners
            if not all(_is_idle(callback, owner) for owner in classes)
        ]
        every_batch = any(
            owner not in _SAFE_TO_CALL_ONCE_PER_RUN and not _is_idle(callback, owner)
            for callback, classes in owners
            for owner in classes
        )
        halt_on_nan = mode == "train" and any(
            keras.callbacks.TerminateOnNaN in classes for _, classes in owners
        )
        # All of training's hooks run before a validation's first batch.
        first = [*begin, "on_train_begin", "on_epoch_begin"] if mode == "train" else _HOOKS
        changes = [_runs_users_code(callbacks, names) for names in (first, _HOOKS, begin + end)]
        # TensorBoard's `update_freq` turns on layer summaries, which the step must be traced with.
        changes[0] |= any(getattr(each, "update_freq", "epoch") != "epoch" for each in callbacks)
        # A rank may have callbacks of its own, but all must run their steps alike.
        needs = team.gather("preparing its callbacks", (every_batch, halt_on_nan, *changes))
        self.every_batch, self.halt_on_nan, *changes = map(any, zip(*needs, strict=True))
        self.changes = CallbackPoints(*changes)

    def begin(self, batch: int) -> None:
        for callback in self._callbacks:
            getattr(callback, f"on_{self._mode}_batch_begin")(batch, logs={})

    def end(self, batch: int, logs: dict[str, Any]) -> None:
        for callback in self._callbacks:
            getattr(callback, f"on_{self._mode}_batch_end")(batch, logs=logs)


def _runs_users_code(callbacks: Sequence[Callback], hooks: Sequence[str]) -> bool:
    owners = (owner for callback in callbacks for owner in _hook_owners(callback, hooks))
    return any(each is None or not each.__module__.startswith(_LIBRARIES) for each in owners)


def _hook_owners(callback: Callback, names: Sequence[str]) -> set[type | None]:
    """Return the classes that define these hooks; None for an instance's own (LambdaCallback)."""
    owners = {
        None
        if name in vars(callback)
        else next(c for c in type(callback).__mro__ if name in vars(c))
        for name in names
    }
    return owners - {Callback}


def _is_idle(callback: Any, owner: type | None) -> bool:
    """Return whether `owner`'s batch hooks are Keras's own, and set to act only once an epoch."""
    if owner is keras.callbacks.TensorBoard:
        return callback.update_freq == "epoch" and not profiles_batches(callback)
    keras_own = owner is not None and owner.__module__.startswith("keras.")
    return keras_own and getattr(callback, "save_freq", None) == "epoch"
