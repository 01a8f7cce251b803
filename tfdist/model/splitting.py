"""Whether a model gives the same result when its batch is split, found by trying it.

Nothing in a Keras model says that its forward pass treats each row apart, or whether an
`add_loss` term is a mean or a sum. So a few rows run once whole and once in two unequal parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.model.batch_norm import fixed_statistics
from tfdist.model.forward import Forward, PureModel, is_seed

_TRIAL_ROWS = 8
# Shares of the largest value. They allow for TF32 and half precision, where kernels differ by
# batch size; rows that are mixed, or a sum taken for a mean, are off by far more.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 5e-3, 5e-2


@dataclass
class SplitRules:
    """How replicas' side results combine. What is not listed as a sum is a mean over rows."""

    obstacle: str | None = None
    summed_losses: set[tuple[int, int]] = field(default_factory=set)
    summed_updates: set[int] = field(default_factory=set)


def uses_half_precision(layers: Sequence[keras.Layer]) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)


def find_split_rules(pure: PureModel, example: Batch, training: bool) -> SplitRules:
    """Leaves the model as it was: every pass runs in a stateless scope."""
    rules = SplitRules()
    if any(getattr(layer, "stateful", False) for layer in pure.layers):
        rules.obstacle = "a stateful layer keeps a state for each row of the batch"
        return rules
    # Dropout hides the answer in training mode; inference mode then gives most of it.
    for mode in dict.fromkeys([training, False]):
        try:
            trial = _Trial(pure, example, mode)
        except Exception as error:  # the model ran on a whole batch, so the row count is to blame
            rules.obstacle = f"the model fails on a part of a batch ({type(error).__name__})"
            return rules
        rules.obstacle = trial.judge_outputs() or trial.judge_side_results(rules)
        if rules.obstacle or not trial.random:
            break
    return rules


class _Trial:
    def __init__(self, pure: PureModel, example: Batch, training: bool) -> None:
        self._pure = pure
        self._values = [keras.ops.convert_to_tensor(variable.value) for variable in pure.variables]
        rows = np.arange(np.clip(example.rows, 3, _TRIAL_ROWS)) % example.rows
        self._rows = [rows, *np.split(rows, [len(rows) // 3])]
        with fixed_statistics(pure.layers):
            self._passes = [self._forward(example, part, training) for part in self._rows]
        self.random = any(is_seed(pure.variables[index]) for index in self._passes[0].updates)
        half_precision = uses_half_precision(pure.layers)
        self._tolerance = _HALF_PRECISION_TOLERANCE if half_precision else _TOLERANCE

    def _forward(self, example: Batch, rows: np.ndarray, training: bool) -> Forward:
        part = Batch(example.x).map(lambda array: keras.ops.convert_to_tensor(array[rows]))
        return self._pure.forward(self._values, part.x, training)

    def judge_outputs(self) -> str | None:
        flat = [keras.tree.flatten(forward.outputs) for forward in self._passes]
        for outputs in zip(*flat, strict=True):
            if outputs[0] is None:
                continue
            whole, first, second = arrays = [_to_numpy(output) for output in outputs]
            row_shapes = [(len(rows), *whole.shape[1:]) for rows in self._rows]
            if [array.shape for array in arrays] != row_shapes:
                return "an output does not have one entry for each row"
            if not self.random and not self._close(whole, np.concatenate([first, second])):
                return "the model's output for one row depends on other rows of the batch"
        return None

    def judge_side_results(self, rules: SplitRules) -> str | None:
        for key in self._passes[0].losses:
            terms = [_to_numpy(forward.losses[key]).sum() for forward in self._passes]
            if self._is_sum(*terms):
                rules.summed_losses.add(key)
            elif not (self.random or self._is_mean(*terms)):
                return f'the add_loss term of "{self._pure.layers[key[0]].name}" couples the rows'
        for index in self._passes[0].updates:
            variable, before = self._pure.variables[index], _to_numpy(self._values[index])
            changes = [_to_numpy(forward.updates[index]) - before for forward in self._passes]
            if self._is_mean(*changes) and changes[0].any():
                rules.summed_updates.discard(index)
            elif self._is_sum(*changes) or (self.random and variable.aggregation == "sum"):
                rules.summed_updates.add(index)
            elif not (self.random or self._is_mean(*changes)):
                return f'the model updates "{variable.path}" from the batch as a whole'
        return None

    def _is_mean(self, whole: Any, first: Any, second: Any) -> bool:
        share = len(self._rows[1]) / len(self._rows[0])
        return self._close(whole, share * first + (1 - share) * second)

    def _is_sum(self, whole: Any, first: Any, second: Any) -> bool:
        return self._close(whole, first + second) and not self._is_mean(whole, first, second)

    def _close(self, expected: Any, found: Any) -> bool:
        if expected.dtype == object:
            return bool(np.array_equal(expected, found))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        # The floor is for differences of equal values, such as a moving mean that stays put.
        return np.allclose(expected, found, 0, self._tolerance * scale + 1e-7, equal_nan=True)


def _to_numpy(tensor: Any) -> np.ndarray:
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return array if array.dtype == object else array.astype("float64")
