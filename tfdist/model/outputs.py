"""Matching targets and weights to a model's outputs, by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import keras

from tfdist.data.batch import Batch
from tfdist.errors import InputError, did_you_mean
from tfdist.model.calls import compute_loss, overrides


def reads_own_targets(model: keras.Model) -> bool:
    """Return whether the user's code, and not Keras, decides what the targets mean."""
    return overrides(model, "train_step", "test_step", "compute_loss", "compute_metrics")


def checked_loss(
    model: keras.Model, batch: Batch, outputs: Any, training: bool, prefix: str
) -> Any:
    if not reads_own_targets(model):
        # Only now are the names of a subclassed model's outputs known.
        Outputs(model, outputs).nest_like_outputs(batch, prefix)
    return compute_loss(model, batch, outputs, training)


class Outputs:
    """The names of a model's outputs, where it has any."""

    def __init__(self, model: keras.Model, outputs: Any) -> None:
        """Read the names from `outputs`: the model's real or symbolic result, or None."""
        self._keyed = isinstance(outputs, Mapping)
        flat = keras.tree.flatten(outputs)
        names = list(outputs) if self._keyed else getattr(model, "output_names", None) or []
        self.names: list[str] = names if self._keyed or len(names) == len(flat) else []
        self._scored = _scored_names(getattr(model, "loss", None), self.names, self._keyed)

    def nest_like_outputs(self, batch: Batch, prefix: str) -> Batch:
        """Return the batch with its targets and sample weights nested like the outputs."""
        if isinstance(batch.y, Mapping):
            self._check_keys(batch.y, f"{prefix}y")
            for name in self._scored - batch.y.keys():
                raise InputError(
                    f'Output "{name}" has a loss, but {prefix}y has no targets for it. Add the '
                    f'key "{name}" to {prefix}y.'
                )
        weights = self.by_position(batch.weights, f"{prefix}sample_weight")
        if self._keyed and isinstance(weights, Mapping):
            weights = {name: weights.get(name) for name in self.names}
        return Batch(batch.x, self.by_position(batch.y, f"{prefix}y"), weights)

    def by_position(self, by_name: Any, what: str) -> Any:
        """Return a dict's values in the order of the outputs, unless the model returns a dict."""
        if not isinstance(by_name, Mapping) or not self.names:
            return by_name
        self._check_keys(by_name, what)
        if self._keyed:
            return by_name
        ordered = tuple(by_name.get(name) for name in self.names)
        return ordered[0] if len(ordered) == 1 else ordered

    def _check_keys(self, keys: Collection[str], what: str) -> None:
        for key in keys if self.names else ():
            if key not in self.names:
                unused = [name for name in self.names if name not in keys] or self.names
                listed = ", ".join(f'"{name}"' for name in self.names)
                raise InputError(
                    f'{what} has the key "{key}", which matches no output.'
                    f"{did_you_mean(key, unused)} Use the names of the model's outputs: {listed}."
                )


def _scored_names(loss: Any, names: list[str], keyed: bool) -> set[str]:
    if isinstance(loss, Mapping):
        return {name for name in names if loss.get(name) is not None}
    if isinstance(loss, tuple | list):
        in_order = sorted(names) if keyed else names
        return {name for name, each in zip(in_order, loss, strict=False) if each is not None}
    return set(names) if loss is not None else set()
