"""Serializing plain values and arrays as JSON and raw bytes, for checkpoints and between ranks.

Unlike a pickle, what is read back can only be data.
"""

from __future__ import annotations

import math
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, type] = {"ordered": OrderedDict, "dict": dict}
_SAMPLED_BYTES = 64 << 20
_SUMMARIZED_BYTES = 1 << 30
_VALUES_AT_ONCE = 1 << 18

# A checksum of what must be equal, and for each group of columns a weighted sum and a norm.
Summary = tuple[int, list[float], list[float]]


def pack(value: Any, store: Callable[[np.ndarray], int]) -> Any:
    """Convert `value` to a form that `json.dumps` can write.

    `store` keeps an array's bytes, and returns an id for them. Raises TypeError for a value that is
    not plain data.
    """
    if isinstance(value, np.generic):  # before float, of which float64 is a subclass
        return {"scalar": pack(np.asarray(value), store)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, deque):
        return {"deque": [pack(list(value), store), value.maxlen]}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {name: [pack(item, store) for item in value]}  # type: ignore[attr-defined]
    if isinstance(value, dict):
        name = "ordered" if isinstance(value, OrderedDict) else "dict"
        return {name: [[pack(key, store), pack(item, store)] for key, item in value.items()]}
    # A variable or a pandas object would come back as a mere array.
    if not hasattr(value, "__array__") or hasattr(value, "assign") or hasattr(value, "iloc"):
        raise TypeError(f"a {type(value).__name__} is not plain data")
    array = np.asarray(value)
    if array.dtype == object:
        return {"objects": [pack(array.ravel().tolist(), store), array.shape]}
    return {"array": [store(_raw(array)), str(array.dtype), array.shape]}


def unpack(packed: Any, load: Callable[[int], Any]) -> Any:
    """Reverse `pack`. `load` takes an id from `store`, and returns the stored bytes."""

    def array(number: int, dtype: str, shape: list[int]) -> np.ndarray:
        return np.frombuffer(load(number), dtype).reshape(shape).copy()

    return unpack_with(packed, array)


def unpack_with(packed: Any, array: Callable[[int, str, list[int]], Any]) -> Any:
    """Reverse `pack`, calling `array(number, dtype, shape)` to make each array."""
    if not isinstance(packed, dict):
        return packed
    inner = partial(unpack_with, array=array)
    ((name, content),) = packed.items()
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(inner, content))
    if name in _MAPPINGS:
        return _MAPPINGS[name]((inner(key), inner(item)) for key, item in content)
    match name, content:
        case "scalar", scalar:
            return inner(scalar)[()]
        case "bytes", text:
            return bytes.fromhex(text)
        case "deque", [items, limit]:
            return deque(inner(items), limit)
        case "objects", [items, shape]:
            return np.array(inner(items), object).reshape(shape)
        case "array", [number, dtype, shape]:
            return array(number, dtype, shape)
    raise ValueError(f"{name} is no kind of packed value")


def fingerprint(arrays: Iterable[Any]) -> int:
    """Return a checksum of shapes and values, using evenly spaced rows of arrays over 64 MiB."""
    total = 0
    for array in arrays:
        total = zlib.crc32(f"{tuple(array.shape)}".encode(), total)
        total = _checksum(_values(array, _SAMPLED_BYTES), total)
    return total


def summarize(array: Any, groups: int = 32) -> Summary:
    """Describe an array so that `alike` sees one changed value, but not another machine's rounding.

    Columns are summed in `groups`, so that one of large numbers does not hide the others. Of an
    array over 1 GiB it reads evenly spaced rows.
    """
    checksum = zlib.crc32(f"{tuple(array.shape)}".encode())
    array = np.atleast_1d(_values(array, _SUMMARIZED_BYTES))
    columns = math.prod(array.shape[1:])
    rows_at_once = max(1, _VALUES_AT_ONCE // max(1, columns))
    parts = ((at, array[at : at + rows_at_once]) for at in range(0, len(array), rows_at_once))
    if "float" not in array.dtype.name:
        for _, part in parts:
            checksum = _checksum(part, checksum)
        return checksum, [], []
    sums, squares = np.zeros((2, columns))
    for start, part in parts:
        part = part.astype(np.float64).reshape(len(part), columns)
        if (unusual := ~(np.abs(part) < 1e100)).any():  # NaN, or too large to square
            checksum = _checksum(np.flatnonzero(unusual), checksum)
            part[unusual] = 0
        sums += _weights(start, len(part)) @ part
        squares += np.einsum("ij,ij->j", part, part)
    group = np.arange(columns) % groups
    sums = np.bincount(group, sums * _weights(len(array), columns))
    return checksum, sums.tolist(), np.sqrt(np.bincount(group, squares)).tolist()


def alike(first: Sequence[Summary], second: Sequence[Summary], tolerance: float = 1e-5) -> bool:
    """Return whether the summarized arrays are equal, within a relative `tolerance` for floats."""
    return len(first) == len(second) and all(
        a[0] == b[0]
        and len(a[1]) == len(b[1])
        and (np.abs(np.subtract(a[1], b[1])) <= tolerance * np.array(a[2])).all()
        for a, b in zip(first, second, strict=True)
    )


def _weights(start: int, count: int) -> np.ndarray:
    """Return scrambled numbers of either sign and size 0.5 to 1, the same on every machine."""
    bits = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    centred = bits / 2.0**64 - 0.5
    return centred + np.copysign(0.5, centred)


def _values(array: Any, most_bytes: int) -> np.ndarray:
    if not isinstance(array, np.ndarray):  # ragged, sparse, or a backend's tensor
        names = (name for name in ("flat_values", "values", "data") if hasattr(array, name))
        array = np.asarray(getattr(array, next(names, ""), array))
    values: np.ndarray = array
    return values[:: -(-values.nbytes // most_bytes)] if values.nbytes > most_bytes else values


def _checksum(array: np.ndarray, start: int) -> int:
    raw = repr(array.tolist()).encode() if array.dtype == object else _raw(array).data
    return zlib.crc32(raw, start)


def _raw(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
