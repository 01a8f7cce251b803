"""Building one op of the one-device step again, for a replica's part of its tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist.engines.tf.replicas.windows import ReplicaPosition, Window, length
from tfdist.model.rows.array_rules import squeezed_axes
from tfdist.model.rows.choices import Choice
from tfdist.model.rows.graph import Op, called_function
from tfdist.model.rows.layouts import SUM, Layout, Partial, Rows, TensorInfo

HALVES = (tf.float16, tf.bfloat16)
_JOINS = {
    "Sum": tf.reduce_sum,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Any": tf.reduce_any,
    "All": tf.reduce_all,
}


def copy(op: Op, inputs: Sequence[Any], **changed: Any) -> Sequence[tf.Tensor]:
    if op.function:
        return op.function(*inputs)
    graph = tf.compat.v1.get_default_graph()
    for value in op.attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            graph._add_function_recursive(called_function(op.source, function.name))
    attributes = op.attributes | changed
    # The public `create_op` spends as long again on checking for deprecated arguments.
    return graph._create_op_internal(op.type, list(inputs), attrs=attributes).outputs


def known_value(at: ReplicaPosition, fact: TensorInfo, dtype: tf.DType) -> tf.Tensor:
    assert fact.value is not None
    if dtype == tf.int64 and tf.is_tensor(at.rows):  # a multiple of the rows may not fit in int32
        at = replace(at, rows=tf.cast(at.rows, dtype))
    entries = [at.size(size) for size in fact.value.flat]
    if all(isinstance(entry, int) for entry in entries):
        return tf.constant(np.array(entries, dtype.as_numpy_dtype).reshape(fact.value.shape))
    return tf.cast(tf.reshape(tf.stack(entries), fact.value.shape), dtype)


def measure(
    at: ReplicaPosition, op: Op, layouts: Sequence[Layout], *parts: Any
) -> Sequence[tf.Tensor]:
    """Return the shape or size that each tensor has in the one-device step."""
    results = list(copy(op, parts))
    for index, layout in enumerate(layouts):
        if not isinstance(layout, Rows) or op.type in ("Rank", "TensorListLength", "TrueAfter"):
            continue
        window, result = at.window(layout.count), results[index]
        if op.type == "Size":
            results[index] = window.global_shape(result[None], 0)[0]
        else:
            results[index] = window.global_shape(result, layout.axis)
    return results


def part(
    at: ReplicaPosition,
    op: Op,
    choice: Choice,
    given: Sequence[TensorInfo],
    widened: Collection[tf.DType],
    *tensors: Any,
) -> Sequence[tf.Tensor]:
    """Compute one window's rows of an op's results, or its term of them."""
    if choice.lane is None or choice.count is None:  # a linear op on terms
        return _in_float32(op, tensors)
    lane, window, inputs = choice.lane, at.window(choice.count), list(tensors)
    rows: Any = next((layout for layout in choice.wanted if isinstance(layout, Rows)), None)
    if op.type.startswith("StatelessRandom"):
        return [_draw(op, window, *inputs)]
    if op.type == "Squeeze":  # a window of one row must keep that axis
        axes = squeezed_axes(op, given[0])
        return [tf.squeeze(inputs[0], axes) if axes else inputs[0]]
    if op.type == "EnsureShape":
        sizes = tf.TensorShape(op.attr("shape"))
        known = sizes.rank and [None if a == rows.axis else n for a, n in enumerate(sizes)]
        return [tf.ensure_shape(inputs[0], known or None)]
    if op.type == "OptionalGetValue":
        dtypes = [op.outputs[0].dtype]
        return tf.raw_ops.OptionalGetValue(
            optional=inputs[0], output_types=dtypes, output_shapes=[None]
        )
    if op.type == "MicroBatchSum" and rows.axis == 0:
        return copy(op, [window.without_repeats(inputs[0], rows)])
    if choice.made == [Partial("Moments")]:
        return [_moments(window, rows, *inputs)]
    for index, entry in lane.shapes.items():
        inputs[index] = window.local_shape(inputs[index], entry)
    if SUM not in choice.made:
        return copy(op, inputs)
    for index in lane.linear:
        layout = choice.wanted[index]
        assert isinstance(layout, Rows)
        inputs[index] = window.without_repeats(inputs[index], layout)
    # One device rounds a sum over rows once, so each term is left unrounded where that is free.
    dtype = op.outputs[0].dtype
    results = (
        _in_float32(op, inputs) if dtype in widened and len(op.outputs) == 1 else copy(op, inputs)
    )
    results = [
        _widen(r) if made == SUM else r for r, made in zip(results, choice.made, strict=True)
    ]
    if op.type == "Mean":
        return [results[0] * _as(window.width, results[0]) / _as(window.rows, results[0])]
    return results


def first_term(at: ReplicaPosition, whole: tf.Tensor) -> list[tf.Tensor]:
    """Turn a whole tensor into terms of a sum: itself in the first window, and zeros in others."""
    term = _widen(whole)
    return [term if at.is_first is True else tf.where(at.is_first, term, tf.zeros_like(term))]


def joined_terms(terms: tf.Tensor, layout: Partial) -> tf.Tensor:
    """Reduce every window's term, stacked on a first axis."""
    if layout.reduction != "Moments":
        return _JOINS[layout.reduction](terms, axis=0)
    means, variances, counts = tf.unstack(terms, 3, axis=1)
    weights = counts / tf.reduce_sum(counts, axis=0)
    mean = tf.reduce_sum(weights * means, axis=0)
    # Pooled variances do not cancel as a mean of squares less a squared mean would.
    return tf.stack([mean, tf.reduce_sum(weights * (variances + tf.square(means - mean)), axis=0)])


def term_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in HALVES else dtype


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, term_dtype(tensor.dtype))


def _as(number: Any, like: tf.Tensor) -> Any:
    return number if isinstance(number, int) else tf.cast(number, like.dtype)


def _in_float32(op: Op, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    single = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    halves = [dtype.as_datatype_enum for dtype in HALVES]
    changed = {name: single for name, value in op.attributes.items() if value.type in halves}
    return copy(op, list(map(_widen, inputs)), **changed)


def _moments(window: Window, rows: Rows, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    """Stack the mean, the variance and the count of a window's own rows."""
    x = _widen(x)
    count = tf.cast(tf.maximum(window.width - window.repeated, 0), x.dtype)

    def mean_of(values: tf.Tensor) -> tf.Tensor:
        mean = tf.reduce_mean(window.without_repeats(values, rows), axes, keepdims=True)
        return (
            mean
            if window.is_even
            else mean * tf.math.divide_no_nan(_as(window.width, x) * 1.0, count)
        )

    mean = mean_of(x)
    variance = mean_of(tf.math.squared_difference(x, mean))
    return tf.stack([mean, variance, tf.zeros_like(mean) + count])


def _draw(op: Op, window: Window, shape: Any, key: Any, counter: Any, algorithm: Any) -> tf.Tensor:
    """Draw a window's stretch of the one-device values, by starting Philox's counter there."""
    local = window.local_shape(shape, 0)
    known = tf.get_static_value(local)
    size = tf.reduce_prod(local) if known is None else math.prod(known.tolist())
    each = size // (window.width if known is not None else tf.cast(window.width, local.dtype))
    first = tf.cast(window.start, tf.int64) * tf.cast(each, tf.int64)
    step = tf.stack([first // 4, tf.zeros([], tf.int64)])[: length(counter, 0)]
    counter = tf.bitcast(tf.bitcast(counter, tf.int64) + step, tf.uint64)
    if isinstance(each, int) and each % 4 == 0:
        return copy(op, [local, key, counter, algorithm])[0]
    (flat,) = copy(op, [tf.cast(tf.stack([size + 3]), local.dtype), key, counter, algorithm])
    return tf.reshape(tf.gather(flat, first % 4 + tf.range(tf.cast(size, tf.int64))), local)
