"""Micro-batches on JAX: Keras's own step, with its forward pass replaced by a loop over them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tfdist.data.batch import Batch
from tfdist.engines.jax import half_precision
from tfdist.engines.jax.rows import prove_split_rules
from tfdist.engines.mesh.mesh import Mesh
from tfdist.errors import InputError
from tfdist.model import internals
from tfdist.model.forward import Forward, PureModel
from tfdist.model.micro_batches import MicroBatches, scored_loss


@dataclass(frozen=True)
class MicroBatchLoop:
    micro_batches: MicroBatches
    mesh: Mesh
    spare_seed: keras.Variable

    @contextmanager
    def tracing(self, model: keras.Model, batch: Batch) -> Iterator[None]:
        pure = PureModel(model, self.spare_seed)
        non_trainable = [pure.positions[id(variable)] for variable in model.non_trainable_variables]
        variables = [*model.trainable_variables, *model.non_trainable_variables]

        def stateless_call(*state_and_x: Any, return_losses: bool = False, **_: Any) -> Any:
            given = dict(zip(map(id, variables), state_and_x[0] + state_and_x[1], strict=True))
            # Of the metrics, only the change counts.
            values = [given.get(id(v), jnp.zeros(v.shape, v.dtype)) for v in pure.variables]
            total = self._total(
                pure, values, batch if self.micro_batches.scored else Batch(batch.x)
            )
            updates = self.micro_batches.whole(values, total).updates
            values = [updates.get(index, value) for index, value in enumerate(values)]
            after = [values[index] for index in non_trainable]
            if self.micro_batches.scored:
                patches.enter_context(_passing_scores_on(pure))
                counted = {i: v for i, v in updates.items() if id(pure.variables[i]) not in given}
                return (scored_loss(total.losses), counted), after, []
            outputs = total.annotated_outputs()
            with pure.scope(values):
                keras.Layer.add_loss(model, list(total.losses.values()))
                return (outputs, after, model.losses) if return_losses else (outputs, after)

        with ExitStack() as patches:
            patches.enter_context(internals.methods_replaced(model, stateless_call=stateless_call))
            yield

    def _total(self, pure: PureModel, values: list[Any], batch: Batch) -> Forward:
        rows, devices = batch.rows, self.mesh.size
        count = -(-rows // (self.micro_batches.rows * devices))
        size = min(rows, -(-rows // (count * devices)) * devices)
        full = rows // size
        micro_batches = self._proven(pure, batch, {size, rows % size} - {0, rows})

        halved = set(map(id, internals.weights_cast_to(pure.model, "float16")))
        values = [
            half_precision.with_rounded_gradient(value) if id(variable) in halved else value
            for variable, value in zip(pure.variables, values, strict=True)
        ]

        def work(micro_batch: Batch, number: Any) -> Any:
            def forward() -> Any:
                """Return the results to concatenate by row, and those to sum."""
                part = self.mesh.split(micro_batch)
                result = micro_batches.forward(pure, values, part, number, micro_batch.rows / rows)
                joined = [
                    key for key, merge in micro_batches.rules.losses.items() if merge == "join"
                ]
                row_terms = {key: result.losses.pop(key) for key in joined}
                return (*result[:3], row_terms), result[3:]

            # Nothing of a micro-batch is kept for the backward pass, which computes it again.
            return (
                half_precision.with_unrounded_gradients(forward)
                if halved
                else jax.checkpoint(forward)()
            )

        stacked = batch.map(lambda a: a[: full * size].reshape(full, size, *a.shape[1:]))
        each = jax.lax.map(lambda micro_batch: work(*micro_batch), (stacked, jnp.arange(full)))
        by_row = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), each[0])
        sums = jax.tree.map(lambda array: array.sum(0, array.dtype), each[1])
        if full * size < rows:
            rest = work(batch.map(lambda array: array[full * size :]), full)
            by_row = jax.tree.map(lambda *parts: jnp.concatenate(parts), by_row, rest[0])
            sums = jax.tree.map(jnp.add, sums, rest[1])
        (outputs, masks, logits, row_terms), (terms, updates) = self.mesh.split(by_row), sums
        return Forward(outputs, masks, logits, dict(sorted((terms | row_terms).items())), updates)

    def _proven(self, pure: PureModel, batch: Batch, sizes: set[int]) -> MicroBatches:
        """Prove the split for the shapes being traced, on which a layer's Python may branch."""
        if not sizes:
            return self.micro_batches
        rules = prove_split_rules(pure, batch, self.micro_batches.training, sizes)
        if rules.obstacle:
            raise InputError(
                f"A batch of {batch.rows} rows cannot be split into micro-batches of "
                f"{' and '.join(map(str, sorted(sizes)))}, because of {rules.obstacle}. Make that "
                "layer treat every batch size alike, or pass a micro_batch_size as large as the "
                "batch."
            )
        return replace(self.micro_batches, rules=rules)


def _passing_scores_on(pure: PureModel) -> Any:
    """Patch `compute_loss` and `compute_metrics` to use what the micro-batches computed.

    The "outputs" that they are given are the loss and the changes to the metrics.
    """

    def compute_loss(x: Any, y: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        return outputs[0]

    def compute_metrics(x: Any, y: Any, outputs: Any, *_: Any) -> Any:
        for index, change in outputs[1].items():
            if index < len(pure.variables) - 1:  # not the spare seed
                pure.variables[index].assign_add(change)
        return pure.model.get_metrics_result()

    return internals.methods_replaced(
        pure.model, compute_loss=compute_loss, compute_metrics=compute_metrics
    )
