"""Converting a user's numbers or text to arrays, and reporting invalid cells."""

from __future__ import annotations

import numbers
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfdist.data.batch import PART_NAMES, Batch, subscript
from tfdist.errors import InputError, warn

_CELLS_SCANNED_AT_ONCE = 1 << 22


def to_arrays(batch: Batch, *, prefix: str = "", warn_non_finite: bool = False) -> Batch:
    """Convert each leaf to a NumPy array, or a ragged or sparse one, keeping the nesting."""

    def convert(value: Any, name: str) -> Any:
        if value is None:
            return None
        if isinstance(value, Mapping):
            converted = {key: convert(item, name + subscript(key)) for key, item in value.items()}
            return OrderedDict(converted) if isinstance(value, OrderedDict) else converted
        if isinstance(value, tuple | list) and not _is_plain_values(value):
            items = [convert(item, name + subscript(i)) for i, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        array = _to_array(value, name)
        if warn_non_finite:
            _warn_non_finite(array, name, _column_names(value))
        return array

    return Batch(
        *(convert(part, prefix + name) for name, part in zip(PART_NAMES, batch, strict=True))
    )


def is_array_like(value: Any) -> bool:
    return hasattr(value, "shape") or hasattr(value, "__array__")


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def is_sparse(array: Any) -> bool:
    return hasattr(array, "dense_shape")


def is_ragged_or_sparse_tensor(array: Any) -> bool:
    return is_sparse(array) or hasattr(array, "row_splits")


def take_rows(array: Any, rows: np.ndarray) -> Any:
    if not is_ragged_or_sparse_tensor(array):
        return array[rows]
    import tensorflow as tf

    if not is_sparse(array):
        return tf.gather(array, rows)
    indices = array.indices.numpy()
    starts, stops = (np.searchsorted(indices[:, 0], rows + offset) for offset in (0, 1))
    cells = np.concatenate([np.arange(*span) for span in zip(starts, stops, strict=True)])
    taken = indices[cells]
    taken[:, 0] = np.repeat(np.arange(len(rows)), stops - starts)
    return tf.SparseTensor(taken, tf.gather(array.values, cells), (len(rows), *array.shape[1:]))


def text_error(array: np.ndarray, name: str, columns: Sequence[Any] | None = None) -> InputError:
    """Return the error for text in numeric data, naming the cell most likely at fault."""
    texts = [index for index, cell in np.ndenumerate(array) if isinstance(cell, str | bytes)]
    index = next((i for i in texts if not _reads_as_number(array[i])), texts[0])
    text = np.asarray(array[index]).item()
    return InputError(
        f"{name} has the text {text!r} {_locate(index, columns)}, where a number is needed. "
        "Correct the cell or convert the column to numbers; for categories, pass the column as "
        "an input of its own to a keras.layers.StringLookup."
    )


def _is_plain_values(value: Any) -> bool:
    """Return whether a list is an array literal, like [[1, 2], [3, 4]], not a nest of arrays."""
    while isinstance(value, tuple | list):
        if not value:
            return True
        value = value[0]
    return isinstance(value, numbers.Number | str | bytes | np.generic)


def _to_array(value: Any, name: str) -> Any:
    if hasattr(value, "n_sparse") or (is_sparse(value) and keras.backend.backend() == "jax"):
        value = _from_foreign_sparse(value)
    if hasattr(value, "detach"):  # PyTorch's tensors, which may be on a GPU
        value = value.detach().cpu()
    if hasattr(value, "tocsr") and keras.backend.backend() == "jax":
        return value.tocsr()  # each batch is made dense as it goes to the device
    if is_sparse(value) or hasattr(value, "tocoo"):
        return _to_sparse_tensor(value)
    if hasattr(value, "row_splits"):
        return value
    if not (is_array_like(value) or isinstance(value, tuple | list)):
        raise InputError(
            f"{name} is a {type(value).__name__}, not an array with a row for each sample. Pass "
            "arrays, tensors or pandas objects, or a dataset or generator of batches."
        )
    try:
        array = _from_pandas(value) if hasattr(value, "iloc") else np.asarray(value)
        if array.ndim == 0:
            raise InputError(f"{name} is a single value. Pass an array with a row for each sample.")
        if array.dtype.kind in "Mm":
            raise TypeError("it holds dates or times")
        if array.dtype == object:
            return _from_objects(array, name, _column_names(value))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as a table of numbers or of text ({error}). Convert every "
            "cell to a number, and pad rows of unequal length with keras.utils.pad_sequences."
        ) from error
    return array


def _from_pandas(value: Any) -> np.ndarray:
    frame = value.to_frame() if value.ndim == 1 else value  # Keras reads a series as one column
    dtypes = set(frame.dtypes)
    uniform = len(dtypes) == 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    if all(dtype.kind in "iu" for dtype in dtypes) and not frame.isna().any(axis=None):
        return frame.to_numpy(None if uniform else "int64")
    if uniform and frame.dtypes.iloc[0].kind != "O":
        return frame.to_numpy()
    if all(dtype.kind in "biuf" for dtype in dtypes):
        return frame.to_numpy(keras.config.floatx(), na_value=np.nan)
    return frame.astype(object).where(frame.notna(), np.nan).to_numpy()


def _from_objects(array: np.ndarray, name: str, columns: Sequence[Any] | None) -> np.ndarray:
    text = np.frompyfunc(lambda cell: isinstance(cell, str | bytes), 1, 1)(array).astype(bool)
    if not text.any():
        return array.astype(keras.config.floatx())
    if text.all():
        return array
    if all(cell is None or cell != cell for cell in array[~text]):
        raise InputError(
            f"{name} holds text, but the cell {_locate(np.argwhere(~text)[0], columns)} is empty. "
            'Fill the empty cells, for example with "", or convert the column to numbers.'
        )
    raise text_error(array, name, columns)


def _from_foreign_sparse(value: Any) -> Any:
    """Convert a JAX or TensorFlow sparse array to a form that the current backend accepts."""
    if keras.backend.backend() == "jax" and not is_sparse(value):
        return value.todense()
    import tensorflow as tf

    if is_sparse(value):
        return tf.sparse.to_dense(tf.sparse.reorder(value))
    cells = value.to_bcoo() if hasattr(value, "to_bcoo") else value
    cells = cells.update_layout(n_batch=0, n_dense=0).sum_duplicates()
    indices, values = np.asarray(cells.indices, "int64"), np.asarray(cells.data)
    real = (indices < cells.shape).all(axis=1)  # JAX pads with indices that are out of range
    return tf.SparseTensor(indices[real], values[real], cells.shape)


def _to_sparse_tensor(value: Any) -> Any:
    import tensorflow as tf

    if not is_sparse(value):
        cells = value.tocoo()
        value = tf.SparseTensor(np.column_stack([cells.row, cells.col]), cells.data, cells.shape)
    return tf.sparse.reorder(value)  # take_rows searches the row numbers


def _warn_non_finite(array: Any, name: str, columns: Sequence[Any] | None) -> None:
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.size == 0:
        return
    rows_at_once = max(1, _CELLS_SCANNED_AT_ONCE // array[0].size)
    for start in range(0, len(array), rows_at_once):
        finite = np.isfinite(array[start : start + rows_at_once])
        if not finite.all():
            row, *cell = np.unravel_index(finite.argmin(), finite.shape)
            index = (start + row, *cell)
            warn(
                f"{name} has {'NaN' if np.isnan(array[index]) else 'infinity'}, first "
                f"{_locate(index, columns)}. Unless the model masks such values its results will "
                "be NaN: fill those cells or drop their rows."
            )
            return


def _column_names(value: Any) -> Sequence[Any] | None:
    if not hasattr(value, "iloc"):
        return None
    return list(value.columns) if value.ndim == 2 else [value.name or 0]


def _locate(index: Sequence[Any], columns: Sequence[Any] | None) -> str:
    row, *cell = (int(i) for i in index)
    if not cell:
        return f"in row {row}"
    if len(cell) > 1:
        return f"in row {row}, at {tuple(cell)}"
    column = columns[cell[0]] if columns else cell[0]
    return f"in row {row}, column " + (f'"{column}"' if isinstance(column, str) else str(column))


def _reads_as_number(text: Any) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
