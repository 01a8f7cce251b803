"""A step whose forward and backward passes are split by rows over several replicas.

    home device:  weights, x                 outputs -> loss                sum -> optimizer
                      \\                     /             \\                 /
    each replica:      forward on its rows -               backward on its rows

The loss, the metrics and the optimizer see the global batch, outside replica context, on the
model's own variables. That is why they behave as on one device, whatever they do. Where every
replica runs the whole of this program, as a TPU's cores and a job's ranks do,
each is its own home device. With micro-batches, a replica's two passes are loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.engines.tf.gradients import add_gradients, sum_gradients, unrounded
from tfdist.engines.tf.piece_loop import PieceLoop, PiecewisePass
from tfdist.engines.tf.placement import device_of
from tfdist.engines.tf.rank_shards import RankShards
from tfdist.engines.tf.replica_protocol import Part, Replicas
from tfdist.errors import warn
from tfdist.model import internals
from tfdist.model.batch_norm import PaddingWouldCount, batch_norm_layers, global_statistics
from tfdist.model.calls import Mode, compute_loss, loss_tracker
from tfdist.model.forward import Forward, PureModel, is_seed
from tfdist.model.pieces import COUNT, SCORE, scored_loss
from tfdist.model.splitting import SplitRules


@dataclass(frozen=True, kw_only=True)
class SplitStep:
    mode: Mode
    home: str | None
    rules: SplitRules
    spare_seed: keras.Variable
    gradient_dtypes: tuple[tf.DType | None, ...]
    pieces: PieceLoop | None = None
    # Whether the variables lie on several devices, and the step is traced to follow them.
    pooled: bool = False

    def __call__(
        self,
        model: keras.Model,
        batch: Batch,
        replicas: Replicas,
        xla: bool,
        shards: RankShards | None = None,
    ) -> Any:
        pure = PureModel(model, self.spare_seed)
        scored = self.pieces is not None and self.pieces.pieces.scored
        with nullcontext() if self.pooled else tf.device(self.home):
            values = [tf.convert_to_tensor(variable.value) for variable in pure.variables]
            parts, sizes = replicas.split(batch if scored else batch.x)
            run = self._in_pieces if self.pieces else self._at_once
            local = run(pure, values, parts, replicas, xla)
            if parts[0].real_rows is not None:
                _refuse_padded_side_results(pure, local.passes[0], self.pieces is None)
            counted = replicas.run(
                lambda i: self._counted(pure, local.passes[i], values, parts[i].counts)
            )
            passes = replicas.collect_passes(counted)
            outputs = _join_outputs(replicas, passes)
            values = self._assign_updates(pure, values, passes, sizes)
            if self.mode == "predict":
                return outputs
            terms = self._merged_terms(pure, passes, sizes)
            loss = scored_loss(terms) if scored else self._loss(pure, values, batch, outputs, terms)
            tracker: keras.Metric = loss_tracker(model)
            tracker.update_state(loss, sample_weight=sum(sizes))
            if self.mode == "train" and model.trainable_weights:
                gradients = self._gradients(pure, replicas, loss, values, local, shards)
                update = _maybe_xla(xla and not self.pooled, partial(_apply, model))
                shards.update(update, gradients, replicas) if shards else update(gradients)
            if scored:
                return model.get_metrics_result()
            return model.compute_metrics(batch.x, batch.y, outputs, sample_weight=batch.weights)

    def _at_once(
        self, pure: PureModel, values: list[Any], parts: list[Part], replicas: Replicas, xla: bool
    ) -> _Local:
        # Detached copies, so that autodiff leaves each replica's gradient on its device.
        copies = replicas.run(lambda _: [tf.stop_gradient(value) for value in values])

        def forward(local: int) -> Forward:
            state = pure.seeded_for(parts[local].replica, replicas.count, copies[local])
            run = _maybe_xla(xla, lambda state, x: pure.forward(state, x, self.mode == "train"))
            result: Forward = run(state, parts[local].x)
            return result

        with global_statistics(pure.layers, replicas.all_gather, parts[0].real_rows):
            passes = replicas.run(forward)
        return _Local(passes, [_weights(pure, each) for each in copies], lambda found: found)

    def _in_pieces(
        self, pure: PureModel, values: list[Any], parts: list[Part], replicas: Replicas, xla: bool
    ) -> _Local:
        assert self.pieces is not None
        own = [part.x if self.pieces.pieces.scored else Batch(part.x) for part in parts]
        traced = self.pieces.trace(pure, own, xla)

        def forward(local: int) -> PiecewisePass:
            state = pure.seeded_for(parts[local].replica, replicas.count, values)
            return PiecewisePass(traced, state, own[local])

        def finish(cotangents: list[list[Any]]) -> list[list[Any]]:
            refine = partial(unrounded, home=self.home)
            return replicas.run(lambda local: runs[local].gradients(cotangents[local], refine))

        runs = replicas.run(forward)
        return _Local([run.forward for run in runs], [run.leaves for run in runs], finish)

    def _counted(
        self, pure: PureModel, forward: Forward, values: list[Any], counts: Any
    ) -> Forward:
        """With each loss term as one number, and nothing added by a row that only stands in."""
        losses = {key: tf.reduce_sum(term) for key, term in forward.losses.items()}
        updates = dict(forward.updates)
        if counts is not True:
            losses = {
                key: tf.where(counts, term, tf.zeros_like(term)) for key, term in losses.items()
            }
            for index in (index for index in updates if self.rules.sums_updates(pure, index)):
                updates[index] = tf.where(counts, updates[index], values[index])
        return forward._replace(losses=losses, updates=updates)

    def _assign_updates(
        self, pure: PureModel, values: list[Any], passes: Sequence[Forward], sizes: list[Any]
    ) -> list[Any]:
        """Store what the forward pass assigned: moving statistics, seeds, layers' metrics."""
        values = list(values)
        for index, first in passes[0].updates.items():
            variable, updates = pure.variables[index], [each.updates[index] for each in passes]
            merged = first
            if self.rules.sums_updates(pure, index):
                merged += sum(update - values[index] for update in updates[1:])
            elif first.dtype.is_floating and not is_seed(variable):
                # A mean written so that it is exact where all replicas agree.
                merged += _row_mean([update - first for update in updates], sizes)
            variable.assign(merged)
            values[index] = tf.stop_gradient(merged)
        return values

    def _merged_terms(
        self, pure: PureModel, passes: Sequence[Forward], sizes: list[Any]
    ) -> dict[tuple[int, int], tf.Tensor]:
        merged = {}
        for key in passes[0].losses:
            terms = [each.losses[key] for each in passes]
            merge = "sum" if key in (SCORE, COUNT) else self.rules.losses.get(key)
            if merge is None and not self.rules.obstacle:  # with one, no batch is split
                _warn_taken_as_mean(pure.layers[key[0]])
            merged[key] = sum(terms) if merge == "sum" else _row_mean(terms, sizes)
        return merged

    def _loss(
        self,
        pure: PureModel,
        values: list[Any],
        batch: Batch,
        outputs: Any,
        terms: dict[tuple[int, int], tf.Tensor],
    ) -> tf.Tensor:
        with pure.scope(values) as scope:
            for (owner, _), term in terms.items():
                pure.layers[owner].add_loss(term)
            loss = compute_loss(pure.model, batch, outputs, self.mode == "train")
        for index, value in scope.updates.items():
            pure.variables[index].assign(value)
        return loss

    def _gradients(
        self,
        pure: PureModel,
        replicas: Replicas,
        loss: tf.Tensor,
        values: list[Any],
        local: _Local,
        shards: RankShards | None,
    ) -> list[Any]:
        weights = pure.model.trainable_weights
        sources = [_weights(pure, values), *local.sources]
        flat = tf.compat.v1.gradients(
            pure.model.optimizer.scale_loss(loss),
            tf.nest.flatten(sources),
            colocate_gradients_with_ops=True,
        )
        # `at_home` is for what the loss takes from the weights directly, such as regularizers.
        at_home, *of_sources = tf.nest.pack_sequence_as(sources, flat)
        shapes = [weight.shape for weight in weights]
        devices = [device_of(weight) if self.pooled else self.home for weight in weights]
        per_replica = local.finish(of_sources)
        owners = shards.owners if shards else [0] * len(weights)
        summed = sum_gradients(replicas, per_replica, shapes, self.gradient_dtypes, devices, owners)
        return [add_gradients(pair) for pair in zip(summed, at_home, strict=True)]


class _Local(NamedTuple):
    """The local replicas' forward passes, and the way back through them."""

    passes: list[Forward]
    # Where autodiff stops on each replica, and what turns the gradients there into the weights'.
    sources: list[list[tf.Tensor]]
    finish: Callable[[list[list[Any]]], list[list[Any]]]


def _weights(pure: PureModel, values: Sequence[Any]) -> list[Any]:
    return [values[pure.positions[id(weight)]] for weight in pure.model.trainable_weights]


def _apply(model: keras.Model, gradients: list[Any]) -> None:
    model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))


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
    compiled = tf.function(
        lambda *arguments: function(*arguments), jit_compile=True, autograph=False
    )
    return lambda *arguments: compiled.get_concrete_function(*arguments)(*arguments)


def _refuse_padded_side_results(pure: PureModel, forward: Forward, global_moments: bool) -> None:
    normalizing = batch_norm_layers(pure.layers) if global_moments else []
    statistics = {id(variable) for layer in normalizing for variable in layer.weights}
    for owner, _ in forward.losses:
        raise PaddingWouldCount(f'the add_loss term of "{pure.layers[owner].name}"')
    for variable in (pure.variables[index] for index in forward.updates):
        if not is_seed(variable) and id(variable) not in statistics:
            raise PaddingWouldCount(f'the update of "{variable.path}"')


def _join_outputs(replicas: Replicas, passes: Sequence[Forward]) -> Any:
    def gather(per_replica: Sequence[list[Any]]) -> list[Any]:
        columns = zip(*per_replica, strict=True)
        return [None if parts[0] is None else replicas.join(parts) for parts in columns]

    outputs = gather([keras.tree.flatten(each.outputs) for each in passes])
    masks = gather([each.masks for each in passes])
    logits = gather([each.logits for each in passes])
    annotated = list(map(internals.annotate, outputs, masks, logits))
    return keras.tree.pack_sequence_as(passes[0].outputs, annotated)


def _row_mean(values: Sequence[tf.Tensor], sizes: list[Any]) -> tf.Tensor:
    dtype = values[0].dtype
    rows = tf.cast(tf.stack(sizes), tf.float64 if dtype == tf.float64 else tf.float32)
    shares = tf.cast(rows / tf.reduce_sum(rows), dtype)
    return tf.add_n([value * shares[replica] for replica, value in enumerate(values)])
