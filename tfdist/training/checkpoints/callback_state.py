"""Saving and restoring the callback attributes that have changed since training began.

Unchanged settings, such as `patience`, therefore come from the call that resumes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import callbacks as stock

from tfdist.errors import warn
from tfdist.model.internals import all_layers
from tfdist.model.state import state_of
from tfdist.training.checkpoints import values
from tfdist.training.checkpoints.mentions import (
    library_attributes,
    referenced_objects,
    user_functions,
)
from tfdist.training.checkpoints.values import MISSING, Decoder, Encoder, Unrestorable

# Attributes that change during a callback's own setup, which runs again on resuming.
_SET_UP = {
    stock.EarlyStopping: ("min_delta",),
    stock.ModelCheckpoint: ("min_delta",),
    stock.ReduceLROnPlateau: ("min_delta",),
    stock.TensorBoard: ("_is_tracing", "_profiler_started"),
}
# The key of a pseudo-callback that holds the globals and closure contents that callbacks use.
_OUTSIDE = "the script"
# Names the arrays that were changed in place, and so may be shared with the script or the data.
_IN_PLACE = "changed in place"


class CallbackState:
    """The state of a run's callbacks. Create it after `on_train_begin`, where they reset."""

    def __init__(self, model: keras.Model, callbacks: Sequence[stock.Callback]) -> None:
        self._model, functions = model, user_functions(callbacks)
        self.runs_users_code = bool(functions)
        self.mentioned = referenced_objects(functions)
        self._owners: dict[str, dict[str, Any]] = {}
        self._set_up: set[tuple[str, str]] = set()
        self._of_library: set[tuple[str, str]] = set()
        seen: Counter[str] = Counter()
        for callback in callbacks:
            seen[kind := type(callback).__name__] += 1
            self._owners[key := f"{kind} {seen[kind]}"] = vars(callback)
            self._of_library |= {(key, name) for name in library_attributes(callback)}
            for stock_kind, names in _SET_UP.items():
                self._set_up |= {(key, name) for name in names if isinstance(callback, stock_kind)}
        self._owners[_OUTSIDE] = {
            name: value for name, value in self.mentioned.items() if _has_state_in_place(value)
        }
        self._opaque: dict[int, Any] = {}
        self._at_start: dict[tuple[str, str], str] = {}
        self._warned = False
        # Whatever the callbacks held as training began, and the variables in that, by name.
        self.objects = {f"{name} of {key}": value for key, name, value in self._attributes()}
        self.variables: dict[str, Any] = {}
        known = self._known_by_id()
        for key, name, value in self._attributes():
            encoder = Encoder(known, None)
            self._at_start[key, name] = values.digest(encoder.encode(value))
            self._opaque |= encoder.opaque
            self.variables |= {f"{name} {n} of {key}": v for n, v in enumerate(encoder.variables)}

    def read(self) -> dict[str, dict[str, Any]]:
        state: dict[str, dict[str, Any]] = {key: {} for key in self._owners}
        known = self._known_by_id()
        for key, name, value in self._attributes():
            encoder = Encoder(known, self._opaque)
            encoded = encoder.encode(value)
            if encoder.has_new_tool or (encoder.lost and (key, name) in self._of_library):
                continue
            if encoder.lost and not self._warned:
                self._warned = True
                warn(
                    f"{_describe(key, name, encoder.lost[0])}, which a checkpoint cannot hold, so "
                    "resuming will need resume_anyway=True. Keep it as arrays, lists or dicts."
                )
            start = self._at_start.get((key, name))
            if start is None or values.digest(encoded) != start:
                state[key][name] = encoded
                if isinstance(value, np.ndarray) and value is self.objects.get(f"{name} of {key}"):
                    state[key].setdefault(_IN_PLACE, []).append(name)
        return state

    def restore(self, state: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """Restore what can be restored, and return a description of each thing that cannot."""
        classes = {
            each.__name__: each for each in self.mentioned.values() if isinstance(each, type)
        }
        decoder, lost = Decoder(self._known(), classes), []
        for key, attributes in self._owners.items():
            saved = dict(state.get(key, {}))
            in_place = saved.pop(_IN_PLACE, ())
            for name, value in saved.items():
                current = attributes.get(name, MISSING)
                if key == _OUTSIDE and current is MISSING:  # its callback is no longer given
                    continue
                self._at_start.pop((key, name), None)
                try:
                    restored = decoder.decode(value, current)
                except Unrestorable as error:
                    lost.append(_describe(key, name, str(error)))
                    continue
                if name in in_place and getattr(current, "shape", None) == restored.shape:
                    current[...] = restored
                else:
                    attributes[name] = restored
        return lost

    def _attributes(self) -> Iterator[tuple[str, str, Any]]:
        for key, attributes in self._owners.items():
            for name, value in list(attributes.items()):
                if (key, name) not in self._set_up:
                    yield key, name, value

    def _known(self) -> dict[str, Any]:
        model = self._model
        layers = {f"layer {index}": layer for index, layer in enumerate(all_layers(model))}
        return layers | state_of(model, "train") | {"the optimizer": model.optimizer}

    def _known_by_id(self) -> dict[int, str]:
        return {id(part): name for name, part in self._known().items()}


def _has_state_in_place(value: Any) -> bool:
    """Return whether a global or closure value is state to save: variables, an RNG or an array.

    Lists and dicts are left out, because a script collects the results of several runs in those.
    """
    holds_variables = values.is_variable(value) or values.variables_of(value) is not None
    return holds_variables or values.is_generator(value) or isinstance(value, np.ndarray)


def _describe(key: str, name: str, kind: str) -> str:
    owner = "A callback" if key == _OUTSIDE else f"The callback {key.rpartition(' ')[0]}"
    return f"{owner} keeps a {kind} in `{name}`"
