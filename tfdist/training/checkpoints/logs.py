"""Restoring the history and the CSV logs to their state at a checkpoint."""

from __future__ import annotations

import csv
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from keras.callbacks import Callback, CSVLogger


def log_lengths(callbacks: Sequence[Callback]) -> dict[str, int]:
    """Return the file size, by path, of each CSVLogger that appends."""
    paths = [Path(each.filename) for each in _loggers(callbacks, append=True)]
    return {str(path): path.stat().st_size for path in paths if path.is_file()}


def drop_unsaved_rows(
    callbacks: Sequence[Callback], lengths: Mapping[str, int], epoch: int
) -> None:
    """Remove the rows from `epoch` on, which the run wrote after its checkpoint and will repeat.

    A file to which anything else has been added since is left alone.
    """
    for logger in _loggers(callbacks, append=True):
        path = Path(logger.filename)
        if (length := lengths.get(str(path))) is None or not path.is_file():
            continue
        added = path.read_bytes()[length:].decode(errors="replace").splitlines()
        firsts = [row[0] for row in csv.reader(added, delimiter=logger.sep) if row]
        epochs = [first for first in firsts if first != "epoch"]
        if firsts and epochs == [str(epoch + index) for index in range(len(epochs))]:
            os.truncate(path, length)
            logger.append_header = length == 0


def replay_history(
    model: keras.Model, callbacks: Sequence[Callback], history: Sequence[tuple[int, dict[str, Any]]]
) -> None:
    """Replay the saved epochs into `model.history`, and each CSVLogger that emptied its file."""
    for callback in [model.history, *_loggers(callbacks, append=False)]:
        for epoch, logs in history:
            callback.on_epoch_end(epoch, dict(logs))


def _loggers(callbacks: Sequence[Callback], append: bool) -> list[CSVLogger]:
    return [c for c in callbacks if isinstance(c, CSVLogger) and bool(c.append) == append]
