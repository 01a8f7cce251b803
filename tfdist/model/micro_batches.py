"""Running a batch as micro-batches, each of which starts from the same state.

Each returns a `Forward`. Outputs, masks and logits are concatenated, and losses and updates are
summed, so an engine's loop needs to know nothing else about them.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
from keras import losses, ops

from tfdist.data.batch import Batch
from tfdist.model import internals
from tfdist.model.calls import compute_loss, overrides, single_metrics
from tfdist.model.forward import Forward, PureModel, is_seed
from tfdist.model.splitting import SplitRules

# Keys in `Forward.losses` of a scored micro-batch: its summed loss, and the divisor of the mean.
SCORE, COUNT = (-1, 0), (-1, 1)
# Far from any gap between the seeds that people pick.
_MICRO_BATCH_SEED_STRIDE = 32_749

_WEIGHTED_MEAN = "mean_with_sample_weight"
_MEANS = ("sum_over_batch_size", "mean", _WEIGHTED_MEAN)
_BY_ROW = {
    losses.BinaryCrossentropy: losses.binary_crossentropy,
    losses.CategoricalCrossentropy: losses.categorical_crossentropy,
    losses.SparseCategoricalCrossentropy: losses.sparse_categorical_crossentropy,
    losses.MeanAbsoluteError: losses.mean_absolute_error,
    losses.MeanSquaredError: losses.mean_squared_error,
}


def scores_by_row(model: keras.Model) -> bool:
    """Return whether each micro-batch can compute its loss and metrics, and drop its outputs."""
    loss: Any = getattr(model, "loss", None)
    with suppress(ValueError):  # a name that only `compile` knows
        loss = losses.get(loss) if isinstance(loss, str) else loss
    plain = type(loss) in _BY_ROW and loss.reduction in _MEANS
    if not (plain or any(loss is function for function in _BY_ROW.values())):
        return False
    metrics = [*single_metrics(model), *internals.metrics_to_compile(model)]
    outputs: Sequence[Any] = getattr(model, "outputs", None) or []
    return (
        len(outputs) == 1
        and len(outputs[0].shape) > 1  # a loss averages the last axis, which must not be the rows
        and not overrides(model, "compute_loss", "compute_metrics", "train_step", "test_step")
        and not any(variable.regularizer for variable in model.trainable_weights)
        and all(map(_measures_by_row, metrics))
    )


def _measures_by_row(metric: Any) -> bool:
    own = type(metric).__module__.startswith("keras.") and isinstance(metric, keras.Metric)
    # The wrapper's function may be anyone's, and a correlation may run along the rows.
    plain = own and type(metric) is not keras.metrics.MeanMetricWrapper
    return isinstance(metric, str) or (plain and internals.metric_axis(metric) == -1)


@dataclass(frozen=True)
class MicroBatches:
    # The most rows that a device works on at once.
    rows: int
    rules: SplitRules
    training: bool
    # Whether a micro-batch computes its own loss and metrics, and returns no outputs.
    scored: bool

    def forward(
        self, pure: PureModel, values: Sequence[Any], micro_batch: Batch, number: Any, share: Any
    ) -> Forward:
        """Run one micro-batch, and weight its losses and updates so that they can be summed.

        `number` counts micro-batches from 0, and `share` is this one's fraction of the rows.
        """
        shift = ops.convert_to_tensor([_MICRO_BATCH_SEED_STRIDE, 0]) * ops.cast(number, "int32")
        values = [
            value + ops.cast(shift, value.dtype) if is_seed(variable) else value
            for variable, value in zip(pure.variables, values, strict=True)
        ]
        forward = pure.forward(values, micro_batch.x, self.training)
        terms = {key: self._weighted(key, term, share) for key, term in forward.losses.items()}
        if self.scored:
            scores, metric_updates = self._score(pure, values, micro_batch, forward.outputs)
            terms |= scores
            forward = Forward(None, [None], [None], {}, forward.updates | metric_updates)
        changes = {}
        for index, updated in forward.updates.items():
            change = updated - values[index]
            if not self.rules.sums_updates(pure, index):
                is_float = keras.backend.is_float_dtype(change.dtype)
                change = change * ops.cast(
                    share if is_float else ops.equal(number, 0), change.dtype
                )
            changes[index] = change
        return forward._replace(losses=terms, updates=changes)

    def whole(self, values: Sequence[Any], total: Forward) -> Forward:
        """Combine the micro-batches' results into what one pass over the batch would leave."""
        return total._replace(updates={i: values[i] + each for i, each in total.updates.items()})

    def _weighted(self, key: tuple[int, int], term: Any, share: Any) -> Any:
        merge = self.rules.losses.get(key)
        if merge == "join":
            return term
        return ops.sum(term) * ops.cast(1 if merge == "sum" else share, term.dtype)

    def _score(
        self, pure: PureModel, values: Sequence[Any], micro_batch: Batch, outputs: Any
    ) -> tuple[dict[tuple[int, int], Any], dict[int, Any]]:
        model, divisor = pure.model, _divisor(pure.model.loss, micro_batch, outputs)
        with pure.scope(values) as scope:
            loss = compute_loss(model, micro_batch, outputs, self.training)
            if self.training and keras.backend.backend() == "jax":
                # There Keras's own train_step loses the mask on the way to the metrics.
                outputs = keras.tree.map_structure(lambda output: output + 0, outputs)
            model.compute_metrics(
                micro_batch.x, micro_batch.y, outputs, sample_weight=micro_batch.weights
            )
        count = ops.cast(divisor, loss.dtype)
        return {SCORE: loss * count, COUNT: count}, scope.updates


def scored_loss(terms: dict[tuple[int, int], Any]) -> Any:
    """Return the batch's loss, from the summed terms of scored micro-batches."""
    loss = ops.divide_no_nan(terms[SCORE], ops.stop_gradient(terms[COUNT]))
    added = [term for key, term in terms.items() if key not in (SCORE, COUNT)]
    return loss + sum(ops.cast(term, loss.dtype) for term in added)


def _divisor(loss: Any, micro_batch: Batch, outputs: Any) -> Any:
    """Return the divisor of Keras's mean loss.

    It is the number, or the total weight, of the positions that no mask or `ignore_class` hides.
    """
    (output,) = keras.tree.flatten(outputs)
    counted = ops.ones(ops.shape(output)[:-1], "float32")
    if (mask := internals.mask_of(output)) is not None:
        counted = counted * ops.cast(mask, "float32")
    if (ignored := (internals.loss_arguments(loss) or {}).get("ignore_class")) is not None:
        labels = ops.reshape(keras.tree.flatten(micro_batch.y)[0], ops.shape(counted))
        counted = counted * ops.cast(ops.not_equal(labels, ignored), "float32")
    weights = keras.tree.flatten(micro_batch.weights)[0]
    if weights is not None and getattr(loss, "reduction", None) == _WEIGHTED_MEAN:
        shape = (*ops.shape(weights), *[1] * ops.ndim(counted))[: ops.ndim(counted)]
        counted = counted * ops.cast(ops.reshape(weights, shape), "float32")
    return ops.sum(counted)
