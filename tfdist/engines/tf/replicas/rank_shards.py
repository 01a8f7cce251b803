"""Gradients and optimizer state split over a job's ranks. Each updates some weights for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from tfdist.engines.tf import placement
from tfdist.engines.tf.replicas.schedule import buckets
from tfdist.errors import InputError
from tfdist.model import internals
from tfdist.model.lazy import is_lazy, stow
from tfdist.model.lazy_tf import held
from tfdist.model.rows.fusions import needed_whole
from tfdist.planning.layouts import owners


class RankShards:
    """Between runs of steps, the state that other ranks own waits on the host."""

    def __init__(self, model: keras.Model, rank: int, count: int) -> None:
        self._weights, self._rank = list(model.trainable_weights), rank
        sizes = [w.shape.num_elements() * tf.as_dtype(w.dtype).size for w in self._weights]
        self.owners = owners(sizes, count)
        owner_of = dict(zip(map(id, self._weights), self.owners, strict=True))
        self._outer_optimizer = model.optimizer
        self._optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        slots = internals.slots_of(self._optimizer)
        matched = {id(slot) for _, slot in slots}
        if any(v.shape.rank and id(v) not in matched for v in self._optimizer.variables):
            raise InputError(
                f"tfdist cannot tell which weight each of {type(self._optimizer).__name__}'s slots "
                'is for, so strategy="sharded" cannot split them over the ranks. Keep them in '
                "lists that follow the weights, as Keras's optimizers do."
            )
        # Every rank adds to the accumulated gradients, and clips them by their global norm.
        whole = set(map(id, internals.accumulated_gradients(self._optimizer)))
        self._slots = [
            (owner_of.get(id(weight), 0), slot) for weight, slot in slots if id(slot) not in whole
        ]
        # Of another rank's gradient, Keras's optimizers need only the norm, and that it is finite.
        self._norm_will_do = type(self._optimizer).__module__.startswith("keras.") and not (
            whole or any(weight.overwrite_with_gradient for weight in self._weights)
        )
        self.elsewhere = [slot for owner, slot in self._slots if owner != rank]

    def settle(self) -> None:
        allocated = [slot for slot in self.elsewhere if not is_lazy(slot)]
        for slot in allocated:
            old = held(slot)
            stow(slot, slot.numpy())
            placement.empty(old)
        if allocated:
            placement.forget_traces(allocated)

    @contextmanager
    def updating_own(self) -> Iterator[None]:
        """While tracing: the optimizer updates only this rank's weights."""

        def apply_own(apply: Callable[..., Any], gradients: Any, *arguments: Any) -> Any:
            kept = list(map(self._kept, gradients, self.owners))
            pairs = zip(self.owners, self._weights, strict=True)
            with self._updating_only([weight for owner, weight in pairs if owner == self._rank]):
                return apply(kept, *arguments)

        with internals.each_replaced([self._outer_optimizer], "apply", apply_own):
            yield

    def share_weights(self, exact_sum: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """While tracing: take each weight from the rank that has updated it."""
        pairs = list(zip(self.owners, self._weights, strict=True))
        for weight, value in self._from_owners(pairs, exact_sum):
            weight.assign(value)

    def fetch(self, exact_sum: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """All ranks must call it."""
        elsewhere = set(map(id, self.elsewhere))
        for slot, value in self._from_owners(self._slots, exact_sum):
            if id(slot) in elsewhere:
                slot.assign(value.numpy())

    def _kept(self, gradient: Any, owner: int) -> Any:
        """Every rank takes part in each gradient's sum, whatever it then keeps of that."""
        if isinstance(gradient, tf.IndexedSlices):
            values, indices = map(needed_whole, [gradient.values, gradient.indices])
            return tf.IndexedSlices(values, indices, gradient.dense_shape)
        if gradient is None:
            return None
        total = needed_whole(gradient)
        return _norm(total) if self._norm_will_do and owner != self._rank else total

    @contextmanager
    def _updating_only(self, weights: Sequence[keras.Variable]) -> Iterator[None]:
        """The optimizer does its bookkeeping for all weights, and its work for these."""
        optimizer, update_step = self._optimizer, self._optimizer.update_step
        own = {id(held(weight)) for weight in weights}

        def update_own(gradient: Any, variable: Any, learning_rate: Any) -> None:
            if id(held(variable) if isinstance(variable, keras.Variable) else variable) in own:
                update_step(gradient, variable, learning_rate)

        with ExitStack() as patches:
            patches.enter_context(internals.methods_replaced(optimizer, update_step=update_own))
            patches.enter_context(internals.averages_hidden(optimizer, self.elsewhere))
            yield

    def _from_owners(
        self, pairs: Sequence[tuple[int, keras.Variable]], exact_sum: Callable[..., tf.Tensor]
    ) -> Iterator[tuple[keras.Variable, tf.Tensor]]:
        groups: dict[Any, list[int]] = {}
        for index, (_, variable) in enumerate(pairs):
            groups.setdefault(held(variable).dtype, []).append(index)
        shapes = [variable.shape for _, variable in pairs]
        size_of = [shape.num_elements() for shape in shapes].__getitem__
        found = [(d, each) for d, group in groups.items() for each in buckets(group, size_of)]
        for dtype, indices in found:
            sizes = list(map(size_of, indices))
            parts = [
                tf.reshape(held(variable), [-1]) if owner == self._rank else tf.zeros(size, dtype)
                for (owner, variable), size in zip((pairs[i] for i in indices), sizes, strict=True)
            ]
            wide = tf.float64 if dtype == tf.float64 else tf.float32
            total = tf.cast(exact_sum(tf.cast(tf.concat(parts, axis=0), wide)), dtype)
            for index, part in zip(indices, tf.split(total, sizes), strict=True):
                yield pairs[index][1], tf.reshape(part, shapes[index])


def _norm(gradient: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.norm(tf.cast(gradient, tf.float64)), gradient.dtype)
