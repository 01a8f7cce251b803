"""Loading weights with Keras's own reader, so that neither a device nor the host holds them all."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfdist.errors import InputError
from tfdist.model import internals
from tfdist.model.lazy import lazy
from tfdist.model.state import state_of
from tfdist.model.unallocated import is_lazy

_SUFFIXES = (".weights.h5", ".weights.json", ".keras", ".h5", ".hdf5")


def load_weights(model: keras.Model, path: Any) -> None:
    _require_loadable(model, path)
    spool, path = _Spool(), Path(path).expanduser()
    variables = list(state_of(model, "train").values())
    try:
        with ExitStack() as undo:
            undo.callback(_finalize, model)

            def assign(assign_now: Callable[[Any], Any], value: Any) -> None:
                variable = assign_now.__self__  # type: ignore[attr-defined]
                if is_lazy(variable):
                    undo.callback(setattr, variable, "stored", variable.stored)
                    variable.store(spool.keep(np.asarray(value, variable.dtype)))
                else:
                    undo.callback(_put_back, assign_now, spool.keep(variable.numpy()))
                    assign_now(value)

            with lazy(), internals.each_replaced(variables, "assign", assign):
                model.load_weights(path)
            undo.pop_all()
    except Exception as error:  # h5py, zipfile and the layers each have their own
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"{path} cannot be loaded, and the model is unchanged. Pass a whole file that was "
            "saved from the same layers, and leave room for a copy of it in TMPDIR. "
            f"Keras says: {cause}"
        ) from error


class _Spool:
    """A temporary file, which lasts as long as any array in it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def keep(self, array: Any) -> _OnDisk:
        array = np.asarray(array)
        kept = _OnDisk(self, self.file.seek(0, os.SEEK_END), array.shape, array.dtype)
        self.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.file.write(b"\0")  # an empty file cannot be mapped
        self.file.flush()
        return kept


@dataclass(frozen=True)
class _OnDisk:
    spool: _Spool
    start: int
    shape: tuple[int, ...]
    dtype: Any

    def __getitem__(self, index: Any) -> np.ndarray:
        mapped = np.memmap(self.spool.file, np.uint8, "r")
        return np.array(np.ndarray(self.shape, self.dtype, mapped, self.start)[index])


def _put_back(assign: Callable[[Any], Any], old: _OnDisk) -> None:
    assign(old[...])


def _finalize(model: keras.Model) -> None:
    """Refresh the copies that Normalization layers make of their weights when those are loaded."""
    for layer in internals.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def _require_loadable(model: Any, path: Any) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(f"model is a {type(model).__name__}. Pass a keras.Model.")
    if not model.built:
        raise InputError(
            "The model is not built, so it has no weights to load into. Inside `tfdist.lazy()`, "
            "give it a keras.Input or call `model.build(input_shape)`."
        )
    if not isinstance(path, str | os.PathLike) or not Path(path).expanduser().is_file():
        raise InputError(f"There is no file {str(path)!r}. Pass the path of a local file.")
    if not str(path).endswith(_SUFFIXES):
        raise InputError(
            f"{path} is not a file of Keras weights. Pass one that ends in {', '.join(_SUFFIXES)}."
        )
