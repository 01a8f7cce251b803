"""How much arithmetic an op does."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import TensorInfo

_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv", "CudnnRNN")
# These only give their input another shape.
_VIEWS = {"ExpandDims", "Reshape", "Squeeze", "EnsureShape", "Const", "ReadVariableOp"}


def is_product(op: Op) -> bool:
    return op.type.startswith(_PRODUCTS)


def operations(op: Op, given: Sequence[TensorInfo], made: Sequence[TensorInfo]) -> int:
    """Estimate a product's floating-point operations, or the elements that another op touches."""
    if op.type in _VIEWS:
        return 0
    if not is_product(op) or any(fact.shape is None for fact in [*given[:3], made[0]]):
        sources = given[1:] if "Gather" in op.type or "Scatter" in op.type else given
        return max((fact.elements for fact in [*sources, *made]), default=0)
    if op.type.startswith("CudnnRNN"):
        steps = given[0].elements // max(1, given[0].shape[-1].estimate)
        return (4 if "Backprop" in op.type else 2) * steps * given[3].elements
    if "Conv" in op.type:
        kernel = made[0] if "BackpropFilter" in op.type else given[1]
        result = given[2] if "Backprop" in op.type else made[0]
        window = kernel.shape[: -2 if "Depthwise" in op.type else -1]
        return 2 * result.elements * math.prod(size.estimate for size in window)
    if op.type == "Einsum":
        terms, result = op.attr("equation").decode().split("->")
        summed: dict[str, int] = {}
        for term, fact in zip(terms.split(","), given, strict=True):
            before, _, after = term.partition("...")
            pairs = [*zip(before, fact.shape, strict=False)]
            pairs += zip(after[::-1], fact.shape[::-1], strict=False)
            summed |= {label: size.estimate for label, size in pairs if label not in result}
        return 2 * made[0].elements * math.prod(summed.values())
    transposed = op.attr("transpose_a") or op.attr("adj_x")
    return int(2 * made[0].elements * given[0].shape[-2 if transposed else -1].estimate)
