"""Rules for the lists and optionals in which loops and branches keep tensors for the gradient.

A list is cut as its elements are, so the axes in its lanes are those of an element.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import tensorflow as tf

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import Lane, OpSplits, TensorInfo, merge_infos
from tfdist.model.rows.sizes import Size

_AXES = range(8)


def list_flow(op: Op, given: list[TensorInfo]) -> OpSplits | None:
    element = given[0].element if given else None
    # The shape argument of a list of lists describes the inner list's handle.
    nested = op.attr("element_dtype") == tf.variant

    def lanes(
        inputs: list[int], shape: int | None = None, out: int = 0, into: int = 0
    ) -> list[Lane]:
        shapes = [] if shape is None or nested or not given[shape].shape else [shape]
        return [
            Lane(
                dict.fromkeys(inputs, axis + into),
                dict.fromkeys(range(len(op.outputs)), axis + out),
                shapes=dict.fromkeys(shapes, axis),
            )
            for axis in _AXES
        ]

    match op.type:
        case "EmptyTensorList" | "TensorListReserve":
            return OpSplits(lanes([], 0), facts={0: _list_of(None)})
        case "OptionalNone":
            return OpSplits(lanes([]), facts={0: _list_of(None)})
        case "OptionalFromValue" if len(given) == 1:
            return OpSplits(lanes([0]), facts={0: _list_of(given[0])})
        case "OptionalGetValue" if len(op.outputs) == 1:
            return OpSplits(lanes([0]), facts={0: element} if element else {})
        case "TensorListFromTensor" if given[0].shape:
            return OpSplits(
                lanes([0], 1, into=1), facts={0: _list_of(TensorInfo(given[0].shape[1:]))}
            )
        case "TensorListPushBack":
            return OpSplits(
                _shared(lanes([0, 1]), element, given[1]),
                facts={0: _list_of(merge_infos(element, given[1]))},
            )
        case "TensorListPopBack":
            return OpSplits(
                lanes([0], 1), facts={0: _list_of(element)} | ({1: element} if element else {})
            )
        case "TensorListSetItem":  # an entry that is never set reads as zeros, so no value is sure
            item = replace(given[2], value=None, axes=None)
            return OpSplits(
                _shared(lanes([0, 2]), element, item),
                facts={0: _list_of(merge_infos(element, item))},
            )
        case "TensorListGetItem":
            return OpSplits(lanes([0], 2), facts={0: element} if element else {})
        case "TensorListStack" if not nested:
            known = element and element.shape is not None
            count = op.attr("num_elements")
            shapes = (
                [[Size(count) if count >= 0 else None, *element.shape]] if element and known else []
            )
            return OpSplits(lanes([0], 1, out=1), shapes)
        case "AddN" | "ZerosLike":
            joined = reduce(merge_infos, [fact.element for fact in given])
            summed = joined and replace(joined, value=None, axes=None)
            return OpSplits(lanes(list(range(len(given)))), facts={0: _list_of(summed)})
    return None


def _shared(lanes: list[Lane], element: TensorInfo | None, item: TensorInfo) -> list[Lane]:
    """Drop the axes on which a new item is unlike the others, since a list may hold any shapes."""
    if element is None or element.shape is None or item.shape is None:
        return lanes
    if element.rank != item.rank:
        return []
    pairs = enumerate(zip(element.shape, item.shape, strict=True))
    unlike = {axis for axis, (size, new) in pairs if size and size != new}
    return [lane for axis, lane in enumerate(lanes) if axis not in unlike]


def _list_of(element: TensorInfo | None) -> TensorInfo:
    inner = element and TensorInfo(element.shape, element.value, element.element, element.axes)
    return TensorInfo((), element=inner)
