"""Saving the arguments with which a callback recompiled the model, and reapplying them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import keras

from tfdist.model.refusal import model_errors
from tfdist.training.checkpoints.callback_state import CallbackState
from tfdist.training.checkpoints.values import is_plain

# These may have been chosen for the machine, so they are saved only if a callback changed them.
_SWITCHES = ("run_eagerly", "steps_per_execution", "jit_compile")


class CompileArguments:
    """The model's `compile` arguments, in a form that a checkpoint can hold.

    Create it as training begins. An object that exists by then is saved by name, not by config.
    """

    def __init__(self, model: keras.Model, callbacks: CallbackState) -> None:
        self._model, self._start = model, _arguments(model)
        self._mentioned = callbacks.mentioned
        sources = {f"the first {name}": value for name, value in self._start.items()}
        self._known = {
            f"{name} {index}": leaf
            for name, value in (sources | callbacks.objects | callbacks.mentioned).items()
            for index, leaf in enumerate(_leaves(value))
        }

    def read(self) -> dict[str, Any]:
        arguments, leaves = _arguments(self._model), []
        for name in _SWITCHES:
            if arguments[name] == self._start[name]:
                del arguments[name]

        def number(leaf: Any) -> int:
            leaves.append(self._encode(leaf))
            return len(leaves) - 1

        return {"nesting": keras.tree.map_structure(number, arguments), "leaves": leaves}

    def restore(self, saved: Mapping[str, Any]) -> str | None:
        """Compile the model, or return the name of an argument that cannot be made again."""
        leaves = []
        for kind, name, content in saved["leaves"]:
            try:
                leaves.append(self._decode(kind, content))
            except model_errors():
                return str(name)
        switches = {name: getattr(self._model, name) for name in _SWITCHES}
        arguments = switches | keras.tree.map_structure(leaves.__getitem__, saved["nesting"])
        # Not the model's own `compile`, which may take other arguments and has led to these.
        keras.Model.compile(self._model, **arguments, auto_scale_loss=False)
        return None

    def _encode(self, leaf: Any) -> tuple[str, str, Any]:
        name = getattr(leaf, "__name__", type(leaf).__name__)
        if is_plain(leaf):
            return "plain", name, leaf
        for key, known in self._known.items():
            if known is leaf:
                return "known", name, key
        try:
            with warnings.catch_warnings(action="ignore"):  # about lambdas
                config = keras.saving.serialize_keras_object(leaf)
        except model_errors():
            config = None
        # A lambda's config is its code, which must not be run from a file.
        is_safe = config is not None and is_plain(config) and "__lambda__" not in repr(config)
        return ("config", name, config) if is_safe else ("lost", name, None)

    def _decode(self, kind: str, content: Any) -> Any:
        if kind == "plain":
            return content
        if kind == "config":
            named = [each for each in self._mentioned.values() if callable(each)]
            custom = {each.__name__: each for each in named if hasattr(each, "__name__")}
            return keras.saving.deserialize_keras_object(content, custom, safe_mode=True)
        return self._known[content]


def _arguments(model: keras.Model) -> dict[str, Any]:
    # `get_compile_config` gives only their configs, and fails if one has none.
    given = model._compile_config.config
    arguments = {
        name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")
    }
    return arguments | {name: getattr(model, name) for name in ("optimizer", *_SWITCHES)}


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value] if callable(value) or isinstance(value, keras.Optimizer) else []
    return [leaf for each in value for leaf in _leaves(each)]
