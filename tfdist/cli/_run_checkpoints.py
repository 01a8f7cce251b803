"""Where a run keeps its checkpoints until it ends."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

from tfdist.cli._config import Config
from tfdist.errors import warn

# Left out while unset, so that a run begun by version 0.1 finds its checkpoints.
_NEWER_KEYS = {"causes", "entry", "folds", "na", "subgroups", "times", "weights"}


def checkpoints_for(folder: Path, config: Config) -> Path:
    """Return a checkpoint folder named by a hash of the config and data, for this run alone."""
    settings = dataclasses.asdict(config)
    del settings["strategy"], settings["cpu_devices"]
    for section in (settings, settings["data"]):
        for key in _NEWER_KEYS & section.keys():
            if not section[key]:
                del section[key]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    if (path := settings["data"]["path"]) and Path(path).is_file():
        with open(path, "rb") as table:
            digest.update(table.read(100_000_000))  # a longer table is refused
    own = folder / f"checkpoints-{digest.hexdigest()[:8]}"
    others = [path.parent for path in folder.glob("checkpoints-*/**/checkpoint-*.tfdist")]
    if others and not own.exists():
        warn(
            f"{others[0]} is from an unfinished run with other settings or data, so this one "
            "starts from the beginning. Repeat that command to finish it, or delete that folder."
        )
    return own


def discard(checkpoints: Path) -> None:
    """Delete a finished run's checkpoints.

    The same command must then train anew, since the model's code may have changed.
    """
    for of_fold in checkpoints.glob("run-*"):
        discard(of_fold)
    for path in checkpoints.glob("checkpoint-*.tfdist"):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # the user has put something there
        checkpoints.rmdir()
