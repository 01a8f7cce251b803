"""A folder of checkpoints. Each is one zip file of JSON and raw arrays, written atomically."""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.errors import CheckpointError, InputError, warn
from tfdist.packing import pack, unpack_with

# Raise this when an older tfdist would misread a checkpoint, and keep reading the older formats.
FORMAT_VERSION = 2

_NAME = re.compile(r"checkpoint-(\d{6,})\.tfdist(\.partial)?")
_CONTENTS = "contents.json"
# The parts of a checkpoint whose arrays stay in the file until they are used.
_LARGE_PARTS = ("variables", "callbacks")
_BYTES_AT_ONCE = 1 << 20
# What the zip and JSON readers raise for a corrupt file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, OSError, RuntimeError, ValueError)


class StoredArray:
    """An array in a checkpoint. It keeps the file open, and so outlasts the file's deletion."""

    def __init__(self, archive: zipfile.ZipFile, number: int, dtype: str, shape: list[int]) -> None:
        self._archive, self._member = archive, archive.getinfo(f"arrays/{number}")
        self.dtype, self.shape = np.dtype(dtype), tuple(shape)
        if self._member.file_size != math.prod(shape) * self.dtype.itemsize:
            raise ValueError(f"array {number} has the wrong size")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raw = np.empty(self._member.file_size, np.uint8)
        with self._archive.open(self._member) as member:
            for start in range(0, len(raw), _BYTES_AT_ONCE):
                raw.data[start : start + _BYTES_AT_ONCE] = member.read(_BYTES_AT_ONCE)
        return np.asarray(np.ndarray(self.shape, self.dtype, raw), dtype)

    def __getitem__(self, index: Any) -> Any:
        part = np.asarray(self)[index]
        return part if part.shape == self.shape else part.copy()  # a view would keep it all


class Folder:
    def __init__(self, path: Any, argument: str) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in str(path) or not str(path):
            raise InputError(f"{argument} is {path!r}. Pass the path of a local or mounted folder.")
        self.path, self._argument = Path(path).expanduser().absolute(), argument
        # The newest checkpoint that is known to be whole.
        self.last_good: Path | None = None

    def require_writable(self) -> None:
        existing = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise CheckpointError(
                f"Checkpoints cannot be written in {existing}: {error.strerror}. Pass another "
                f"{self._argument}; to resume from a read-only folder, pass that as resume_from."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, since two runs in it would delete each other's checkpoints.

        A new folder is removed again if nothing is saved in it.
        """
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        held: list[int] = []

        def release() -> None:
            while held:
                os.close(held.pop())

        try:
            with suppress(ImportError, OSError):  # Windows and some network file systems cannot
                import fcntl

                held.append(os.open(self.path, os.O_RDONLY))
                # Otherwise a loader's worker that outlives a killed run would keep the lock.
                os.register_at_fork(after_in_child=release)
                try:
                    fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not os.path.samestat(os.fstat(held[0]), self.path.stat()):
                        raise BlockingIOError  # the run before has just removed the folder
                except (BlockingIOError, FileNotFoundError):
                    raise CheckpointError(
                        f"Another run is saving its checkpoints in {self.path}. Wait for it to "
                        f"end, or pass another {self._argument}."
                    ) from None
            try:
                yield
            finally:
                if is_new:
                    with suppress(OSError):
                        self.path.rmdir()
        finally:
            release()

    def read_newest(self) -> dict[str, Any] | None:
        """Return the contents of the newest undamaged checkpoint, or None if there are none."""
        damaged = []
        for path in (path for path in reversed(self._files()) if path.suffix == ".tfdist"):
            if (contents := _read(path)) is None:
                damaged.append(path.name)
                continue
            if damaged:
                warn(f"{self.path / damaged[0]} is damaged, so the run resumes from {path.name}.")
            self.last_good = path
            return contents
        if damaged:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged: {', '.join(damaged)}. Restore them "
                "from a copy, or delete them to train from the start."
            )
        return None

    def write(self, contents: dict[str, Any]) -> None:
        """Write a checkpoint, and delete all others except the last good one."""
        found = self._files()
        number = 1 + max(map(_number, found), default=0)
        path = self.path / f"checkpoint-{number:06}.tfdist"
        unfinished = path.with_suffix(".tfdist.partial")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for old in found:  # delete partial files first, to free space
                if old.suffix == ".partial":
                    old.unlink()
            _write(unfinished, contents)
            unfinished.replace(path)
            _flush_names(self.path)
            for old in found:
                if old != self.last_good:
                    old.unlink(missing_ok=True)
        except OSError as error:
            kept = f"{self.last_good.name} is unharmed" if self.last_good else "none is saved yet"
            raise CheckpointError(
                f"A checkpoint cannot be written in {self.path}: {error.strerror}; {kept}. Make "
                "room for three checkpoints there, and run the same call again."
            ) from None
        finally:
            with suppress(OSError):
                unfinished.unlink()
        self.last_good = path

    def _files(self) -> list[Path]:
        """Return the checkpoint files, oldest first. No other file in the folder is touched."""
        named = (path for path in self.path.glob("checkpoint-*") if _NAME.fullmatch(path.name))
        return sorted((path for path in named if path.is_file()), key=_number)


def _number(path: Path) -> int:
    return int(path.name.partition("-")[2].partition(".")[0])


def _write(path: Path, contents: dict[str, Any]) -> None:
    with path.open("xb") as file:
        with zipfile.ZipFile(file, "w") as archive:

            def store(raw: Any) -> int:
                number = len(archive.filelist)
                archive.writestr(f"arrays/{number}", raw.data)
                return number

            packed = {"format_version": FORMAT_VERSION, "contents": pack(contents, store)}
            archive.writestr(_CONTENTS, json.dumps(packed))
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's contents, or None if it is damaged. Every part's CRC is checked."""
    try:
        archive = zipfile.ZipFile(path)  # closed once the last of its arrays is dropped
        packed = json.loads(archive.read(_CONTENTS))
        if packed["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} is in format {packed['format_version']}, and this tfdist reads "
                f"formats up to {FORMAT_VERSION}. Upgrade tfdist."
            )
        if archive.testzip() is not None:
            return None
        stored = partial(StoredArray, archive)
        return {
            name: unpack_with(part, stored if name in _LARGE_PARTS else lambda *a: stored(*a)[...])
            for name, part in packed["contents"]["dict"]
        }
    except PermissionError:
        raise CheckpointError(f"{path} may not be read. Change its permissions.") from None
    except _DAMAGE:
        return None


def _flush_names(folder: Path) -> None:
    """Sync the folder, so that a power cut cannot lose both the old checkpoints and the new one."""
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
