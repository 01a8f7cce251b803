"""Looking up an op in TensorFlow's GPU kernel registry, which a GPU build has even with no GPU."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels


def gpu_kernel(op: str, dtypes: Mapping[str, tf.DType]) -> Any:
    """Return the KernelDef for an op with these type attributes, or None if a GPU has none."""

    def allows(constraint: Any) -> bool:
        dtype = dtypes.get(constraint.name)
        return dtype is None or dtype.as_datatype_enum in constraint.allowed_values.list.type

    return next((each for each in _kernels(op) if all(map(allows, each.constraint))), None)


def gathers_on_gpu(dtype: tf.DType) -> bool:
    """Return whether a GPU can gather rows of this dtype without copying the table to the host."""
    # TensorFlow keeps int32 tensors on the host, whatever the kernel.
    return dtype != tf.int32 and gpu_kernel("GatherV2", {"Tparams": dtype}) is not None


@functools.cache
def _kernels(op: str) -> list[Any]:
    listed = kernels.get_registered_kernels_for_op(op).kernel
    return [each for device in ("GPU", "DEFAULT") for each in listed if each.device_type == device]
