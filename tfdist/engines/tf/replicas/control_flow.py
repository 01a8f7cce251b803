"""Building a loop or a branch of the one-device step again, from its lowered bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfdist.engines.tf.replicas.nodes import part_shape
from tfdist.engines.tf.replicas.windows import ReplicaPosition
from tfdist.model.rows.choices import Choice, Need
from tfdist.model.rows.graph import Op, Tensor
from tfdist.model.rows.layouts import TensorInfo
from tfdist.model.rows.proof import loop_carried_indices

# Takes its inputs by their positions.
Body = Callable[[ReplicaPosition, dict[int, Any]], list[tf.Tensor]]


class Loop:
    def __init__(
        self, op: Op, choice: Choice, facts: dict[Tensor, TensorInfo], test: Body, body: Body
    ) -> None:
        self._test, self._body = test, body
        self._given = [i for i, wanted in enumerate(choice.wanted) if wanted is not Need.NOTHING]
        self._moving = {i: (facts[op.outputs[i]], choice.made[i]) for i in loop_carried_indices(op)}
        self._count, self._parallel = len(op.outputs), op.attr("parallel_iterations")

    def __call__(self, at: ReplicaPosition, *tensors: Any) -> list[tf.Tensor | None]:
        """Build the loop. An input that it leaves unchanged gives None, as readers take that."""
        given = dict(zip(self._given, tensors, strict=True))
        shapes = [tf.TensorShape(part_shape(at, *each)) for each in self._moving.values()]

        def inputs(state: Sequence[Any]) -> dict[int, Any]:
            return given | dict(zip(self._moving, state, strict=True))

        def shaped(state: Sequence[Any]) -> list[Any]:
            for tensor, shape in zip(state, shapes, strict=True):
                tensor.set_shape(shape)
            return list(state)

        final = tf.while_loop(
            lambda *state: self._test(at, inputs(state))[0],
            lambda *state: shaped(self._body(at, inputs(state))),
            shaped([given[index] for index in self._moving]),
            shape_invariants=shapes,
            parallel_iterations=self._parallel,
        )
        results = dict(zip(self._moving, final, strict=True))
        return [results.get(index) for index in range(self._count)]


class Branches:
    def __init__(self, if_true: Body, if_false: Body) -> None:
        self._bodies = if_true, if_false

    def __call__(self, at: ReplicaPosition, condition: tf.Tensor, *tensors: Any) -> list[tf.Tensor]:
        inputs = dict(enumerate(tensors))
        # tf.cond wants a result, even of branches that only have effects.
        branches = [lambda body=body: [*body(at, inputs), tf.constant(0)] for body in self._bodies]
        return tf.cond(condition, *branches)[:-1]
