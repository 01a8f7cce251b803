"""Compiling a step: alone, or as the body of a loop over a block of batches."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from tfdist.data.batch import Batch, Block
from tfdist.engines.workers import others_may_run

# The specs of a flattened batch, with None for a leaf that is None.
Specs = tuple[Any, ...]


@dataclass(frozen=True)
class ProgramKey:
    """The key that tells one compiled program of a step from another."""

    nesting: str
    specs: Specs
    order_rank: int  # 0 for a lone batch
    # How much is one XLA program: the whole loop, one step, or each stage of a replica's step.
    xla: Literal["loop", "step", "stages"] | None = None
    # How a step on replicas is traced and cut.
    split: Any = None

    @staticmethod
    def of(block: Block, specs: Specs) -> ProgramKey:
        order_rank = 0 if block.order is None else block.order.shape.rank
        return ProgramKey(nesting_of(block.table), specs, order_rank)


def batch_specs(block: Block) -> Specs:
    def spec(leaf: Any) -> Any:
        if leaf is None or block.order is None:
            return None if leaf is None else tf.type_spec_from_value(leaf)
        return tf.TensorSpec(block.order.shape[1:] + leaf.shape[1:], leaf.dtype)

    return tuple(map(spec, tf.nest.flatten(block.table)))


def rows_of(specs: Specs) -> Any:
    return next(spec.shape[0] for spec in specs if spec and spec.shape.rank)


def nesting_of(batch: Batch) -> str:
    return repr(tf.nest.map_structure(lambda _: None, batch))


def batch_from(like: Batch, specs: Specs) -> Callable[[Sequence[Any]], Batch]:
    """Return a function that nests a batch's arrays as `like` does. It holds on to no data."""
    nesting = tf.nest.map_structure(lambda _: None, like)

    def build(arrays: Sequence[Any]) -> Batch:
        given = iter(arrays)
        leaves = [None if spec is None else next(given) for spec in specs]
        return tf.nest.pack_sequence_as(nesting, leaves)

    return build


class Signatures:
    """The input signatures that a step is traced for.

    The first shape keeps its sizes. Others share a signature that is open where they differ.

    That bounds the traces however lengths vary. It is also how Keras traces, and Keras weighs a
    batch in each output's logged loss by whether its size was known while tracing.
    """

    def __init__(self) -> None:
        self._known: list[Specs] = []

    def find(self, specs: Specs, open_rows: bool) -> Specs:
        if open_rows:
            specs = with_rows(specs, None)
        for known in self._known:
            if _supertype(known, specs) == known:
                return known
        widened = (_supertype(known, specs) for known in reversed(self._known))
        self._known.append(next(filter(None, widened), specs))
        return self._known[-1]


def keras_leaves_rows_open(model: keras.Model) -> bool:
    """Return whether `model.fit` traces even the first batch for any row count, if counts vary."""
    version = tuple(int(part) for part in keras.version().split(".")[:2])
    return version < (3, 16) or model.steps_per_execution > 1


def with_rows(specs: Specs, rows: int | None) -> Specs:
    """Give each dense array this many rows, or any number."""

    def resized(spec: Any) -> Any:
        dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
        return tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype) if dense else spec

    return tuple(map(resized, specs))


def _supertype(first: Specs, second: Specs) -> Specs | None:
    if first == second:
        return first
    if [spec is None for spec in first] != [spec is None for spec in second]:
        return None
    pairs = zip(first, second, strict=True)
    common = tuple(a and a.most_specific_common_supertype([b]) for a, b in pairs)
    # An unknown rank would break most layers, so data of another rank starts afresh.
    fits = all(
        a is None or (c and c.shape.rank is not None) for a, c in zip(first, common, strict=True)
    )
    return common if fits else None


def compile_program(step: Callable[[Batch], Any], like: Batch, variant: ProgramKey) -> Any:
    """Trace a step for one variant, alone or in a loop.

    The result takes a lone batch's arrays, or (order, start, stop, halt_on_nan, *table).
    """
    build = batch_from(like, variant.specs)
    specs = [spec for spec in variant.specs if spec is not None]

    def flat_step(*arrays: Any) -> Any:
        return step(build(arrays))

    if not variant.order_rank:
        return trace(flat_step, specs, xla=variant.xla in ("loop", "step"))

    def loop(order: Any, start: Any, stop: Any, halt_on_nan: Any, *table: Any) -> Any:
        def logged_step(*arrays: Any) -> Any:  # no lambda: TPUStrategy names a scope after it
            return drop_none_logs(flat_step(*arrays))

        # Traced ahead of the loop, whose state must start with logs of the right form.
        one_step = trace(logged_step, specs, xla=variant.xla == "step")
        log_specs = tf.nest.map_structure(_spec_of, one_step.structured_outputs)

        def unfinished(position: Any, logs: Any) -> Any:
            loss = logs.get("loss", 0.0)
            finite = tf.reduce_all(tf.math.is_finite(tf.cast(loss, tf.float32)))
            return (position < stop) & (finite | ~halt_on_nan)

        def advance(position: Any, _: Any) -> Any:
            index = tf.gather(order, position)
            return position + 1, one_step(*(tf.gather(array, index) for array in table))

        return tf.while_loop(
            unfinished,
            advance,
            (start, tf.nest.map_structure(_zeros, log_specs)),
            shape_invariants=(start.shape, log_specs),
            parallel_iterations=1,
        )

    row_axes = variant.order_rank - 1  # whether an entry of the order is a vector of rows
    arguments = [
        tf.TensorSpec([None, *specs[0].shape[:row_axes]], tf.int64),
        *(tf.TensorSpec([], dtype) for dtype in (tf.int32, tf.int32, tf.bool)),
        *(tf.TensorSpec([None, *spec.shape[row_axes:]], spec.dtype) for spec in specs),
    ]
    return trace(loop, arguments, xla=variant.xla == "loop")


def call_program(
    program: Any, block: Block, start: int, stop: int, halt_on_nan: bool
) -> tuple[int, Any]:
    arrays = block.table.arrays()
    if block.order is None:
        with others_may_run():
            return stop, to_host(program(*arrays))
    bounds = [tf.constant(value) for value in (start, stop, halt_on_nan)]
    with others_may_run():
        position, logs = program(block.order, *bounds, *arrays)
        return int(position), to_host(logs)


def to_host(results: Any) -> Any:
    return tf.nest.map_structure(lambda r: r.numpy() if isinstance(r, tf.Tensor) else r, results)


def trace(function: Callable[..., Any], specs: list[Any], xla: bool = False) -> Any:
    compiled = tf.function(function, autograph=False, jit_compile=xla or None)
    # A trace makes many objects and frees few, so collecting during it only costs time.
    collects = gc.isenabled()
    gc.disable()
    try:
        return compiled.get_concrete_function(*specs)
    finally:
        if collects:
            gc.enable()


def drop_none_logs(logs: dict[str, Any] | None) -> dict[str, Any]:
    """Drop the logs that are None, which a custom step may return and a loop cannot carry."""
    return {name: value for name, value in (logs or {}).items() if value is not None}


def _spec_of(tensor: Any) -> Any:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _zeros(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([size or 0 for size in spec.shape] if spec.shape.rank else [], spec.dtype)
