"""Keeping what was traced for a model. As in Keras, it lasts until the model is compiled again."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from tfdist.model.calls import Mode, compile_marks, same_objects

_kept: weakref.WeakKeyDictionary[keras.Model, dict[tuple[Mode, Hashable], tuple[list[Any], Any]]]
_kept = weakref.WeakKeyDictionary()


def recall(model: keras.Model, mode: Mode, key: Hashable, held: Sequence[Any] = ()) -> Any:
    """What `keep` was given, or None if that is stale, or was kept with other objects `held`."""
    marks, traced = _kept.get(model, {}).get((mode, key), ([], None))
    return traced if same_objects(marks, [*_traced_from(model, mode), *held]) else None


def keep(
    model: keras.Model, mode: Mode, key: Hashable, traced: Any, held: Sequence[Any] = ()
) -> None:
    """`traced` must not refer back to the model, or neither is ever freed."""
    _kept.setdefault(model, {})[mode, key] = [*_traced_from(model, mode), *held], traced


def forget(model: keras.Model, mode: Mode, kind: type = object) -> None:
    """Drop what was kept for a step, or only what is of this kind."""
    entries = _kept.get(model, {})
    for key, (_, traced) in list(entries.items()):
        if key[0] == mode and isinstance(traced, kind):
            del entries[key]


def make_function(model: keras.Model, mode: Mode) -> None:
    """Have Keras make its own function for the step, as its `fit` would. That traces nothing.

    Setting the function to None, which is how users ask Keras to trace again, then shows.
    """
    before = _traced_from(model, mode)
    getattr(keras.Model, f"make_{mode}_function")(model)
    after = _traced_from(model, mode)
    for key, (marks, _) in _kept.get(model, {}).items():
        if key[0] == mode and same_objects(marks[: len(before)], before):
            marks[: len(before)] = after


def _traced_from(model: keras.Model, mode: Mode) -> list[Any]:
    """Objects whose replacement makes the model's traces stale. None refers back to the model."""
    return [
        *compile_marks(model, mode),
        model.jit_compile,
        model.supports_jit,
        *model.trainable_variables,
        None,
        *model.non_trainable_variables,
    ]
