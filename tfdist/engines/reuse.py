"""A cache of each model's traces. As in Keras, they last until the model is compiled again."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from tfdist.model.calls import Mode, retrace_keys, same_objects

_kept: weakref.WeakKeyDictionary[keras.Model, dict[tuple[Mode, Hashable], tuple[list[Any], Any]]]
_kept = weakref.WeakKeyDictionary()


def recall(model: keras.Model, mode: Mode, key: Hashable, held: Sequence[Any] = ()) -> Any:
    """Return what `keep` cached, or None if it is stale or was cached with other `held` objects."""
    marks, traced = _kept.get(model, {}).get((mode, key), ([], None))
    return traced if same_objects(marks, [*_traced_from(model, mode), *held]) else None


def keep(
    model: keras.Model, mode: Mode, key: Hashable, traced: Any, held: Sequence[Any] = ()
) -> None:
    """Cache `traced`, which must not refer back to the model, or neither is ever freed."""
    _kept.setdefault(model, {})[mode, key] = [*_traced_from(model, mode), *held], traced


def forget(model: keras.Model, mode: Mode, kind: type = object) -> None:
    """Drop a step's cached entries, or only those of type `kind`."""
    entries = _kept.get(model, {})
    for key, (_, traced) in list(entries.items()):
        if key[0] == mode and isinstance(traced, kind):
            del entries[key]


def make_function(model: keras.Model, mode: Mode) -> None:
    """Have Keras make its own function for the step, as its `fit` would. That traces nothing.

    Users ask Keras to trace again by setting that function to None, which `recall` can then detect.
    """
    before = _traced_from(model, mode)
    getattr(keras.Model, f"make_{mode}_function")(model)
    after = _traced_from(model, mode)
    for key, (marks, _) in _kept.get(model, {}).items():
        if key[0] == mode and same_objects(marks[: len(before)], before):
            marks[: len(before)] = after


def _traced_from(model: keras.Model, mode: Mode) -> list[Any]:
    """Return the objects whose replacement makes a trace stale. None refers back to the model."""
    return [
        *retrace_keys(model, mode),
        model.jit_compile,
        model.supports_jit,
        *model.trainable_variables,
        None,
        *model.non_trainable_variables,
    ]
