"""Converting an array to a host tensor with one copy."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_LARGE_BYTES = 4 << 20
_ALIGNMENT = 64


def to_tensor(array: np.ndarray) -> tf.Tensor:
    """Convert an array with one copy. `tf.convert_to_tensor` holds a second one, made to align."""
    if array.nbytes < _LARGE_BYTES or array.dtype.kind not in "fiu" or not array.dtype.isnative:
        return tf.convert_to_tensor(array)
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    aligned = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % _ALIGNMENT)
    aligned[...] = array
    return tf.experimental.dlpack.from_dlpack(aligned.__dlpack__())
