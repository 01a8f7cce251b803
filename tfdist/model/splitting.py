"""Whether a model gives the same result when its batch is split, found by trying it.

Nothing in a Keras model says that its forward pass treats each row apart, or whether an
`add_loss` term is a mean or a sum. So a few rows run whole, in two unequal parts, and with the
first part replaced by other rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from tfdist.data.batch import Batch
from tfdist.model.batch_norm import fixed_statistics
from tfdist.model.forward import Forward, PureModel, is_seed
from tfdist.planning.splitting import Unproven

# "join" is for a loss term with one entry a row, which the user's compute_loss must see as such.
Merge = Literal["mean", "sum", "join"]

_TRIAL_ROWS = 8
_VALUES_A_ROW = 1 << 18
# Shares of the largest value. They allow for TF32 and half precision, where kernels differ by
# batch size; a sum taken for a mean is off by far more.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 5e-3, 5e-2


@dataclass
class SplitRules:
    """How replicas' side results combine, by their keys in `Forward`, as far as it is known."""

    obstacle: Unproven | str | None = None
    losses: dict[tuple[int, int], Merge] = field(default_factory=dict)
    updates: dict[int, Merge] = field(default_factory=dict)

    def sums_updates(self, pure: PureModel, index: int) -> bool:
        declared = "sum" if pure.variables[index].aggregation == "sum" else "mean"
        return self.updates.get(index, declared) == "sum"


class _Runs(NamedTuple):
    """One thing, such as an output, in each run of the trial."""

    whole: Any
    first: Any
    second: Any
    swapped_whole: Any
    swapped_first: Any


def uses_half_precision(layers: Sequence[keras.Layer]) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)


def evident_obstacle(layers: Sequence[keras.Layer], example: Batch) -> str | None:
    """Causes that need no trial, or that the first rows might not show."""
    if any(array.shape[:1] != (example.rows,) for array in Batch(example.x).arrays()):
        return "an input does not have one entry for each row"
    for layer in layers:
        if getattr(layer, "stateful", False):
            return "a stateful layer keeps a state for each row of the batch"
        if isinstance(layer, keras.layers.TextVectorization):
            config = layer.get_config()
            if config["output_mode"] == "int" and not config["output_sequence_length"]:
                return f'"{layer.name}" has no output_sequence_length, and pads by the batch'
    return None


def find_split_rules(
    pure: PureModel, example: Batch, training: bool, repeatable: bool, room: int | None = None
) -> SplitRules:
    """Leaves the model as it was. It is `repeatable` if Keras's seeds drive all it draws.

    `room` is the number of rows that a device can work on at once, if that is limited.
    """
    most = int(np.clip(room or _TRIAL_ROWS, _TRIAL_ROWS // 2, _TRIAL_ROWS))
    try:
        trial = _Trial(pure, example, training, repeatable, most)
    except Exception as error:  # the model ran on a whole batch, so the row count is to blame
        return SplitRules(f"the model fails on a part of a batch ({type(error).__name__})")
    rules = SplitRules()
    rules.obstacle = trial.judge_outputs() or trial.judge_side_results(rules)
    return rules


class _Trial:
    def __init__(
        self, pure: PureModel, example: Batch, training: bool, repeatable: bool, most_rows: int
    ) -> None:
        self._pure, self._repeatable = pure, repeatable
        random = np.random.default_rng(0)
        self._values = [_awakened(variable, random) for variable in pure.variables]
        rows = np.arange(np.clip(example.rows, 2, most_rows)) % example.rows
        first, second = np.split(rows, [max(1, len(rows) // 3)])
        other = second[-len(first) :]
        self._rows = _Runs(rows, first, second, np.concatenate([other, second]), other)
        with fixed_statistics(pure.layers):
            self._passes = _Runs(*(self._forward(example, part, training) for part in self._rows))
        seeded = any(is_seed(pure.variables[index]) for index in self._passes.whole.updates)
        self._random = seeded or not repeatable
        half_precision = uses_half_precision(pure.layers)
        self._tolerance = _HALF_PRECISION_TOLERANCE if half_precision else _TOLERANCE

    def _forward(self, example: Batch, rows: np.ndarray, training: bool) -> Forward:
        part = Batch(example.x).map(lambda array: keras.ops.convert_to_tensor(array[rows]))
        forward = self._pure.forward(self._values, part.x, training)
        outputs = list(map(_thinned, keras.tree.flatten(forward.outputs)))
        return Forward(outputs, [], [], forward.losses, forward.updates)

    def judge_outputs(self) -> str | None:
        flat = [keras.tree.flatten(forward.outputs) for forward in self._passes]
        for outputs in zip(*flat, strict=True):
            if outputs[0] is None:
                continue
            runs = _Runs(*map(_to_numpy, outputs))
            row_shapes = [(len(rows), *runs.whole.shape[1:]) for rows in self._rows]
            if [array.shape for array in runs] != row_shapes:
                return "an output does not have one entry for each row"
            joined = np.concatenate([runs.first, runs.second])
            if self._swap_leaks(runs) or not (self._random or self._close(runs.whole, joined)):
                return "the model's output for one row depends on other rows of the batch"
        return None

    def judge_side_results(self, rules: SplitRules) -> str | None:
        for key in self._passes.whole.losses:
            runs = _Runs(*(_to_numpy(each.losses.get(key, 0.0)).sum() for each in self._passes))
            merges = self._merges(runs)
            if len(merges) == 1:
                rules.losses[key] = merges[0]
            elif not merges and self._repeatable:
                return f'the add_loss term of "{self._pure.layers[key[0]].name}" couples the rows'
        for index in self._passes.whole.updates:
            before = self._values[index]
            after = [each.updates.get(index, before) for each in self._passes]
            merges = self._merges(_Runs(*(_to_numpy(each) - _to_numpy(before) for each in after)))
            if len(merges) == 1:
                rules.updates[index] = merges[0]
            elif not merges and self._repeatable:
                path = self._pure.variables[index].path
                return f'the model updates "{path}" from the batch as a whole'
        return None

    def _swap_leaks(self, runs: _Runs) -> bool:
        """Same shapes and seeds, so rows that were not swapped must come out as they did."""
        if not self._repeatable or runs.whole.dtype == object:
            return False
        change = np.nan_to_num(np.abs(runs.whole - runs.swapped_whole), posinf=0)
        swapped, kept = np.split(change, [len(runs.first)])
        rounding = 1e-6 * np.abs(runs.whole[len(runs.first) :])
        return bool((kept > 1e-3 * swapped.max(initial=0) + rounding).any())

    def _merges(self, runs: _Runs) -> list[Merge]:
        """The ways of merging that fit: both for a value that is zero, none for a coupled one."""
        share = len(self._rows.first) / len(self._rows.whole)
        weights: dict[Merge, tuple[float, float]] = {"mean": (share, 1 - share), "sum": (1, 1)}
        merges = [
            merge
            for merge, (a, b) in weights.items()
            if self._close(runs.whole, a * runs.first + b * runs.second)
        ]
        in_whole, alone = runs.whole - runs.swapped_whole, runs.first - runs.swapped_first
        if merges or not (self._random and self._repeatable and np.any(alone)):
            return merges
        # The second part alone draws other numbers, but the first rows of a batch draw the same
        # whatever its size. So swapping them shows their weight in the whole.
        return [merge for merge, (a, _) in weights.items() if self._close(in_whole, a * alone)]

    def _close(self, expected: Any, found: Any) -> bool:
        if expected.dtype == object:
            return bool(np.array_equal(expected, found))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        # The floor is for differences of equal values, such as a moving mean that stays put.
        return np.allclose(expected, found, 0, self._tolerance * scale + 1e-7, equal_nan=True)


def _thinned(output: Any) -> Any:
    """Some of each row's values, where it has as many as a language model's logits."""
    values = 0 if output is None else math.prod(output.shape[1:])
    return output[..., :: values // _VALUES_A_ROW] if values > _VALUES_A_ROW else output


def _awakened(variable: keras.Variable, random: np.random.Generator) -> Any:
    """It, or its value with noise if that is constant: a gate at zero hides what lies behind it."""
    if not variable.trainable or not keras.backend.is_float_dtype(variable.dtype):
        return variable
    value = keras.ops.convert_to_tensor(variable.value)
    if not math.prod(variable.shape) or keras.ops.max(value) > keras.ops.min(value):
        return variable
    scale = 0.3 / math.sqrt(math.prod(variable.shape[:-1]))
    return value + keras.ops.cast(random.uniform(scale / 2, scale, variable.shape), variable.dtype)


def _to_numpy(tensor: Any) -> np.ndarray:
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return array if array.dtype == object else array.astype("float64")
