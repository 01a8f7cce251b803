"""The folder that `tfdist fit` and `DeepHitEstimator.save` write, and prediction reads."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfdist.errors import InputError, warn

# Raise this when an older tfdist would misread run.json, and keep reading the older formats.
FORMAT_VERSION = 3

MODEL, METRICS, CONFIG, MANIFEST = FILES = "model.keras", "metrics.json", "config.yaml", "run.json"
REPORT = "report.html"
# A report.html that does not begin like this is the user's own, and is never overwritten.
REPORT_BEGINS = '<!doctype html><html lang="en"><head><meta name="generator" content="tfdist">'


def check_destination(folder: Path, option: str = "--out") -> None:
    """Raise InputError if saving a run in `folder` would fail or overwrite the user's files."""
    check_writable(folder, option)
    is_run = (folder / MANIFEST).is_file() and _load_manifest(folder) is not None
    for path in (folder / name for name in FILES):
        if path.is_dir() or (path.exists() and not is_run):
            raise InputError(
                f"{path} exists, and is not part of a tfdist run. "
                f"Move it, or pass another {option}."
            )


def check_writable(folder: Path, option: str = "--out") -> None:
    existing = next(
        path for path in (folder, *folder.parents) if path.is_symlink() or path.exists()
    )
    if not existing.is_dir():
        raise InputError(f"{existing} is not a folder, so {option} cannot go there. Pass another.")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {existing}: {error.strerror}. Pass another {option}."
        ) from None


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files move into `folder` once all of them are complete."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".tfdist-") as staging:
        yield Path(staging)
        for path in sorted(Path(staging).iterdir()):
            path.replace(folder / path.name)


def write(
    folder: Path, task: str, model: Any, manifest: Mapping[str, Any], texts: Mapping[str, str]
) -> None:
    """Write the model, the manifest and `texts` (contents by file name) to a run folder.

    Files of an earlier run that are not among `texts` are removed.
    """
    header = {"format_version": FORMAT_VERSION, "task": task}
    texts = {**texts, MANIFEST: json.dumps({**header, **manifest}, indent=2) + "\n"}
    ours = [METRICS, CONFIG, REPORT]
    if (folder / REPORT).exists() and not _is_report(folder / REPORT):
        ours.remove(REPORT)
        if texts.pop(REPORT, None):
            warn(f"{folder / REPORT} is not from tfdist, so it is kept and no report is written.")
    with staged(folder) as staging:
        model.save(staging / MODEL)
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8")
    for name in ours - texts.keys():
        (folder / name).unlink(missing_ok=True)


def _is_report(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(REPORT_BEGINS.encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    for name in (MANIFEST, MODEL):
        if not (folder / name).is_file():
            raise InputError(f"There is no {folder / name}. Pass the --out of tfdist fit.")
    manifest = _load_manifest(folder)
    if manifest is None:
        raise damaged(folder / MANIFEST)
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format {manifest['format_version']}, and this tfdist reads formats up "
            f"to {FORMAT_VERSION}. Upgrade tfdist."
        )
    return manifest


def damaged(path: Path) -> InputError:
    """Return the error for a file of a run folder that cannot be read."""
    return InputError(
        f"{path} is damaged or from another run. Restore it, or run tfdist fit again."
    )


def _load_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except ValueError:
        return None
    match manifest:
        case {"format_version": int(), "task": str()}:
            return manifest
    return None
