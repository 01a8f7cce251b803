"""A step whose forward and backward passes are split by rows over several replicas.

    home device:  weights, x                 outputs -> loss                sum -> optimizer
                      \\                     /             \\                 /
    each replica:      forward on its rows -               backward on its rows

The loss, the metrics and the optimizer see the global batch, outside replica context, on the
model's own variables. That is why they behave as on one device, whatever they do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf.gradients import add_gradients, sum_gradients
from tfdist.engines.tf.mirrored import Replicas
from tfdist.errors import warn
from tfdist.model import internals
from tfdist.model.batch_norm import global_statistics
from tfdist.model.calls import Mode, compute_loss, loss_tracker
from tfdist.model.forward import Forward, PureModel, is_seed
from tfdist.model.splitting import SplitRules


@dataclass(frozen=True, kw_only=True)
class SplitStep:
    mode: Mode
    replicas: Replicas
    home: str
    rules: SplitRules
    spare_seed: keras.Variable
    gradient_dtypes: tuple[tf.DType | None, ...]

    def __call__(self, model: keras.Model, batch: Batch, xla: bool) -> Any:
        pure, training = PureModel(model, self.spare_seed), self.mode == "train"
        with tf.device(self.home):
            values = [tf.convert_to_tensor(variable.value) for variable in pure.variables]
            sizes = _part_sizes(batch, self.replicas.count)
            shares = tf.cast(tf.stack(sizes) / tf.reduce_sum(sizes), tf.float64)
            parts = _split(batch.x, sizes)
            # Detached copies, so that autodiff leaves each replica's gradient on its device.
            copies = self.replicas.run(lambda _: [tf.stop_gradient(value) for value in values])

            def forward(replica: int) -> Forward:
                return _maybe_xla(xla, lambda state, x: pure.forward(state, x, training))(
                    pure.seeded_for(replica, copies[replica]), parts[replica]
                )

            with global_statistics(pure.layers, self.replicas.all_gather):
                passes = self.replicas.run(forward)
            outputs = _gather_outputs(passes)
            values = self._assign_updates(pure, values, passes, shares)
            if self.mode == "predict":
                return outputs
            loss = self._global_loss(pure, values, batch, outputs, passes, shares)
            if training and model.trainable_weights:
                self._optimize(pure, loss, values, copies, xla)
            return model.compute_metrics(batch.x, batch.y, outputs, sample_weight=batch.weights)

    def _assign_updates(
        self, pure: PureModel, values: list[Any], passes: Sequence[Forward], shares: tf.Tensor
    ) -> list[Any]:
        """Store what the forward pass assigned: moving statistics, seeds, layers' metrics."""
        values = list(values)
        for index, first in passes[0].updates.items():
            variable, updates = pure.variables[index], [each.updates[index] for each in passes]
            merged = first
            declared = "sum" if variable.aggregation == "sum" else "mean"
            if self.rules.updates.get(index, declared) == "sum":
                merged += sum(update - values[index] for update in updates[1:])
            elif first.dtype.is_floating and not is_seed(variable):
                # A mean written so that it is exact where all replicas agree.
                merged += _row_mean([update - first for update in updates], shares)
            variable.assign(merged)
            values[index] = tf.stop_gradient(merged)
        return values

    def _global_loss(
        self,
        pure: PureModel,
        values: list[Any],
        batch: Batch,
        outputs: Any,
        passes: Sequence[Forward],
        shares: tf.Tensor,
    ) -> tf.Tensor:
        with pure.scope(values) as scope:
            for key in passes[0].losses:
                terms = [tf.reduce_sum(each.losses[key]) for each in passes]
                layer, merge = pure.layers[key[0]], self.rules.losses.get(key)
                if merge is None:
                    _warn_taken_as_mean(layer)
                layer.add_loss(sum(terms) if merge == "sum" else _row_mean(terms, shares))
            loss = compute_loss(pure.model, batch, outputs, self.mode == "train")
        for index, value in scope.updates.items():
            pure.variables[index].assign(value)
        rows = tf.shape(Batch(batch.x).arrays()[0])[0]
        tracker: keras.Metric = loss_tracker(pure.model)
        tracker.update_state(loss, sample_weight=rows)
        return loss

    def _optimize(
        self, pure: PureModel, loss: tf.Tensor, values: list[Any], copies: list[Any], xla: bool
    ) -> None:
        weights, optimizer = pure.model.trainable_weights, pure.model.optimizer
        position = {id(variable): index for index, variable in enumerate(pure.variables)}
        sources = [[state[position[id(w)]] for w in weights] for state in [values, *copies]]
        flat = tf.compat.v1.gradients(
            optimizer.scale_loss(loss), tf.nest.flatten(sources), colocate_gradients_with_ops=True
        )
        # `at_home` is for what the loss takes from the weights directly, such as regularizers.
        at_home, *per_replica = tf.nest.pack_sequence_as(sources, flat)
        shapes = [weight.shape for weight in weights]
        summed = sum_gradients(self.replicas, per_replica, shapes, self.gradient_dtypes, self.home)
        gradients = [add_gradients(pair) for pair in zip(summed, at_home, strict=True)]

        def apply(gradients: list[Any]) -> None:
            optimizer.apply_gradients(zip(gradients, weights, strict=True))

        _maybe_xla(xla, apply)(gradients)


def _warn_taken_as_mean(layer: keras.Layer) -> None:
    warn(
        f'An add_loss term of "{layer.name}" is taken as a mean over rows, which a trial could '
        "not confirm. If it is a sum, it now counts for less than on one device: make it a mean, "
        'or pass strategy="single".'
    )


def _maybe_xla(xla: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    """One XLA program cannot span devices, so each device's share is compiled apart."""
    if not xla:
        return function
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return lambda *arguments: compiled.get_concrete_function(*arguments)(*arguments)


def _part_sizes(batch: Batch, parts: int) -> list[Any]:
    """Rows for each replica, at most one apart; Python ints if the batch's size is known."""
    first = Batch(batch.x).arrays()[0]
    rows = first.shape[0] or tf.shape(first)[0]
    return [(rows + parts - 1 - replica) // parts for replica in range(parts)]


def _split(x: Any, sizes: list[Any]) -> list[Any]:
    pieces = [
        [None] * len(sizes) if leaf is None else tf.split(leaf, sizes)
        for leaf in tf.nest.flatten(x)
    ]
    return [tf.nest.pack_sequence_as(x, list(part)) for part in zip(*pieces, strict=True)]


def _gather_outputs(passes: Sequence[Forward]) -> Any:
    def gather(per_replica: Sequence[list[Any]]) -> list[Any]:
        columns = zip(*per_replica, strict=True)
        return [None if parts[0] is None else tf.concat(list(parts), axis=0) for parts in columns]

    outputs = gather([keras.tree.flatten(each.outputs) for each in passes])
    masks = gather([each.masks for each in passes])
    logits = gather([each.logits for each in passes])
    annotated = list(map(internals.annotate, outputs, masks, logits))
    return keras.tree.pack_sequence_as(passes[0].outputs, annotated)


def _row_mean(values: Sequence[tf.Tensor], shares: tf.Tensor) -> tf.Tensor:
    return tf.add_n([value * tf.cast(shares[i], value.dtype) for i, value in enumerate(values)])
