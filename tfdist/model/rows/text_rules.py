"""Ops on text, which run whole. Their rules give only shapes, so that later ops find the rows."""

from __future__ import annotations

from tfdist.model.rows.graph import Op
from tfdist.model.rows.layouts import OpSplits, TensorInfo, size_array
from tfdist.model.rows.rulebook import rule
from tfdist.model.rows.sizes import MINUS_ONE, Size


@rule("AsString StringLower StaticRegexReplace StringToHashBucketFast")
def _each_string(op: Op, x: TensorInfo) -> OpSplits:
    return OpSplits((), [x.shape])


@rule("LookupTableFindV2")
def _lookup(op: Op, table: TensorInfo, keys: TensorInfo, default: TensorInfo) -> OpSplits | None:
    return None if default.rank else OpSplits((), [keys.shape])


@rule("StringSplitV2")
def _split(op: Op, texts: TensorInfo, separator: TensorInfo) -> OpSplits:
    return OpSplits(facts={2: TensorInfo((Size(2),), size_array([texts.shape[0], None]))})


@rule("RaggedTensorToTensor")
def _padded(
    op: Op, shape: TensorInfo, values: TensorInfo, default: TensorInfo, *partitions: TensorInfo
) -> OpSplits | None:
    """Give the result as many rows as the ragged tensor, unless `shape` asks for a number."""
    traced, asked = op.outputs[0].shape, shape.sizes()
    if not traced or not asked or asked[0] != MINUS_ONE:
        return None
    if op.attr("row_partition_types")[0] == b"FIRST_DIM_SIZE":
        rows = (partitions[0].sizes() or [None])[0]
    else:
        rows = partitions[0].shape[0].plus(MINUS_ONE)
    return OpSplits((), [[rows, *[None] * (len(traced) - 1)]])
