"""Building an optimizer again, for a callback that changes what is trainable before any step.

Keras on TensorFlow builds an optimizer in the first step. tfdist builds it earlier, for the plan.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from tfdist.model.calls import Mode
from tfdist.model.internals import all_optimizers
from tfdist.model.unallocated import is_lazy


class UnbuiltOptimizers:
    """The optimizers that a step is about to build, and the variables that they already have."""

    def __init__(self, model: keras.Model, mode: Mode) -> None:
        optimizers = all_optimizers(model) if mode == "train" else []
        self._before = [
            (each, set(map(id, each.variables))) for each in optimizers if not each.built
        ]

    @contextmanager
    def built_again(self) -> Iterator[None]:
        """Unbuild the optimizers for the `with` block to build again. Loaded values are kept."""
        dropped = [
            [variable for variable in optimizer.variables if id(variable) not in known]
            for optimizer, known in self._before
        ]
        for (optimizer, _), variables in zip(self._before, dropped, strict=True):
            for variable in variables:
                optimizer._tracker.untrack(variable)
            optimizer._trainable_variables_indices.clear()
            optimizer.built = False
        yield
        for (optimizer, _), variables in zip(self._before, dropped, strict=True):
            left = [variable for variable in variables if not is_lazy(variable)]
            for variable in optimizer.variables:
                kinds = [(each.name, each.shape) for each in left]
                if (kind := (variable.name, variable.shape)) in kinds:
                    variable.assign(left.pop(kinds.index(kind)))
