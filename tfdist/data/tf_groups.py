"""Reading a `tf.data.Dataset` many batches at a time.

Fetching one element into Python costs more than a small model's step. So the pipeline itself
stacks its batches into groups, and Python fetches a group.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.data.batch import Batch
from tfdist.data.blocks import stack_size
from tfdist.data.source import ReadOptions

# Fewer batches do not earn back the tracing of the pipeline's extra stage.
_FEWEST_BATCHES = 16
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def reads_outside_state(dataset: Any) -> bool:
    """Return whether the pipeline may use a variable, table or Python that callbacks can change."""
    if not isinstance(dataset, tf.data.Dataset):
        return True
    functions = (each.function for stage in _stages(dataset) for each in stage._functions())
    return any(map(_reads_outside_state, functions))


def draws_at_random(dataset: Any) -> bool:
    """Return whether passes may differ, because the pipeline reshuffles or reads outside state."""
    if reads_outside_state(dataset):
        return True
    stages = _stages(dataset)
    return any(getattr(stage, "_reshuffle_each_iteration", False) for stage in stages)


def group_size(dataset: Any) -> int:
    """Return how many batches to fetch at once; 1 if they cannot be stacked or read early."""
    specs = tf.nest.flatten(dataset.element_spec)
    if not all(map(_is_stackable, specs)) or reads_outside_state(dataset):
        return 1
    count, rows = int(dataset.cardinality()), specs[0].shape[0] or _declared_rows(dataset)
    if 0 <= count < _FEWEST_BATCHES or not rows:
        return 1
    size = stack_size(rows * sum(math.prod(spec.shape[1:]) * spec.dtype.size for spec in specs))
    return min(size, count) if count > 0 else size


def grouped(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Return a dataset of (stacked batches, their shapes), padded to the longest in each group."""

    @tf.autograph.experimental.do_not_convert
    def with_shapes(*parts: Any) -> Any:
        # `map` spreads a plain tuple over the arguments, and passes any other element as one.
        element = parts if type(dataset.element_spec) is tuple else parts[0]
        return element, tuple(map(tf.shape, tf.nest.flatten(element)))

    return dataset.map(with_shapes, synchronous=True).padded_batch(size)


class GroupedPass(Iterator[Batch]):
    """The batches of a `grouped` dataset, one by one or, with `stack`, many at once."""

    def __init__(self, groups: Iterable[Any], reading: ReadOptions) -> None:
        self._stacks = (
            stack for parts, shapes in groups for stack in _stacks(parts, shapes, reading)
        )
        self._stack: Batch | None = None
        self._position = 0

    def __next__(self) -> Batch:
        if self._stack is None or self._position == self._stack.rows:
            self._stack, self._position = next(self._stacks), 0
        self._position += 1
        return self._stack.map(lambda array: array[self._position - 1])

    def stack(self, most: int) -> Batch:
        """Stack the last batch read with the already fetched ones of its shape that follow it."""
        assert self._stack is not None
        start = self._position - 1
        self._position = min(self._stack.rows, start + most)
        return self._stack.map(lambda array: array[start : self._position])


def _stacks(element: Any, shapes: Any, reading: ReadOptions) -> Iterator[Batch]:
    """Cut a group wherever the number of rows changes, and drop the padding."""
    arrays = [np.asarray(tensor) for tensor in tf.nest.flatten(element)]
    rows = [np.asarray(shape)[:, 0].tolist() for shape in shapes]
    start = 0
    for sizes, alike in itertools.groupby(zip(*rows, strict=True)):
        count = len(list(alike))
        # As one long batch, so that targets are matched and weighted once for all of them.
        joined = [
            array[start : start + count, :size].reshape(count * size, *array.shape[2:])
            for array, size in zip(arrays, sizes, strict=True)
        ]
        batch = reading.prepare(Batch.unpack(tf.nest.pack_sequence_as(element, joined)))
        yield _cut(batch, count)
        start += count


def _cut(batch: Batch, count: int) -> Batch:
    return batch.map(lambda array: array.reshape(count, len(array) // count, *array.shape[1:]))


def _is_stackable(spec: Any) -> bool:
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        return False
    is_number = spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool
    return bool(is_number and spec.shape[1:].is_fully_defined())


def _declared_rows(dataset: tf.data.Dataset) -> int | None:
    """Return the size given to the pipeline's last `batch`. It only decides the group size."""
    sizes = (stage._batch_size for stage in _stages(dataset) if hasattr(stage, "_batch_size"))
    return next(map(int, sizes), None)


def _stages(dataset: tf.data.Dataset) -> Iterator[Any]:
    pending = [dataset]
    while pending:
        yield (stage := pending.pop())
        pending += stage._inputs()


def _reads_outside_state(function: Any) -> bool:
    if any(tensor.dtype in (tf.resource, tf.variant) for tensor in function.captured_inputs):
        return True
    graph = function.graph.as_graph_def()
    nodes = itertools.chain(graph.node, *(each.node_def for each in graph.library.function))
    return any(node.op in _PYTHON_OPS for node in nodes)
