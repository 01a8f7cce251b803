"""Finding the checkpoint to resume from, and checking that it belongs to this call."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tfdist.cluster.team import Team
from tfdist.errors import CheckpointError, InputError, warn
from tfdist.training import arguments
from tfdist.training.arguments import Arguments
from tfdist.training.checkpoints import differences
from tfdist.training.checkpoints.folder import Folder, StoredArray
from tfdist.training.checkpoints.identity import FIRST_RATE

_AFRESH = "pass another folder to train from the start"
_DESCRIPTION = ("model", "settings", "program")


@dataclass
class Storage:
    """A call's checkpoint settings, and the checkpoint that it resumes from.

    The chief's arguments apply to all ranks, and only the chief touches the files.
    """

    saves: bool = False
    every: int | None = None  # steps; None for each epoch
    anyway: bool | str = False
    # The checkpoint to resume from, without its variables, and its path.
    saved: dict[str, Any] | None = None
    source: str = ""
    # The identity of each checkpoint that was found, by its path.
    identities: dict[str, Any] = field(default_factory=dict)
    # The parts of the checkpoint that do not suit this call, and that `resume_anyway` skips.
    dropped: set[Literal["readers", "optimizer", "rate", "comparison"]] = field(default_factory=set)
    # On the chief only.
    folder: Folder | None = None
    variables: dict[str, StoredArray] | None = None
    log_lengths: dict[str, int] = field(default_factory=dict)

    def refuse(self, difference: str, about_data: bool = False) -> None:
        """Refuse to resume, unless `resume_anyway` allows this difference."""
        if self.anyway is True or (about_data and self.anyway == "data"):
            warn(f"{difference}. The run goes on, as resume_anyway asks.")
            return
        narrow = ', or resume_anyway="data" to allow only this' if about_data else ""
        raise CheckpointError(
            f"{difference}. Each call of fit needs its own checkpoints: {_AFRESH}, or delete "
            f"these. To go on from them regardless, pass resume_anyway=True{narrow}."
        )


def open_storage(given: Arguments, team: Team, at_end: ExitStack) -> Storage:
    """Lock the checkpoint folder until `at_end` closes, and find the checkpoint to resume from."""
    with team.without_stall_timeout():
        storage = _open(given, at_end) if team.rank == 0 else Storage()
    names = "saves", "every", "anyway", "saved", "source", "identities"
    shared = {name: getattr(storage, name) for name in names}
    return replace(storage, **team.from_chief("looking for a checkpoint", shared))


def require_same_run(storage: Storage, identity: dict[str, Any], epochs: int) -> dict[str, Any]:
    """Raise if the checkpoint is another run's. Return the identity that the run continues with."""
    assert storage.saved is not None
    saved, position = storage.saved["identity"], storage.saved["position"]
    # The model may already be as callbacks left it, as when a notebook cell is rerun.
    latest = storage.saved.get("step", {}).get("latest")
    is_latest = latest and not differences.model_difference(latest, identity)
    if is_latest and differences.model_difference(saved, identity):
        rate = {name: each for name, each in saved["call"].items() if name == FIRST_RATE}
        identity = identity | {part: saved[part] for part in _DESCRIPTION}
        identity["call"] = identity["call"] | rate
    for path, found in storage.identities.items():
        _compare(storage, path, found, identity)
    if "readers" in storage.dropped and position["stage"] != "begin":
        position |= {"stage": "begin", "steps": 0, "logs": None}
    if (begun := position["epoch"] + (position["stage"] != "begin")) > epochs:
        raise CheckpointError(
            f"{storage.source} has reached epoch {begun}, but epochs is {epochs}. Raise epochs, "
            f"or {_AFRESH}."
        )
    if obstacle := differences.trace_obstacle(saved, identity):
        warn(
            f"The step cannot be compared op by op with that of {storage.source}, because "
            f"{obstacle}. Only its layers, loss and optimizer were compared, so a change in their "
            "code may have gone unseen."
        )
    if position["stage"] == "begin" and (position["stop_training"] or begun == epochs):
        end = "was stopped by a callback" if position["stop_training"] else "finished"
        warn(
            f"{storage.source} is from a run that {end} after epoch {begun}, so it is loaded and "
            f"nothing is trained. If that is not meant, {_AFRESH}."
        )
    # Format 1 names the device count. Its draws on one device are those of today on any number.
    drawn = (saved["draws"] or "").replace("with 1 device and", "with")
    if identity["draws"] and identity["draws"] != drawn:
        warn(
            f"The model has random layers, and was saved on {saved['draws']}. On "
            f"{identity['draws']} they draw other numbers, so the run will not end exactly as an "
            "uninterrupted one."
        )
    return identity


def _compare(storage: Storage, path: str, then: dict[str, Any], now: dict[str, Any]) -> None:
    def differs(part: str, *words: str) -> str | None:
        chosen = [
            {
                name: fact
                for name, fact in side.get(part, {}).items()
                if any(w in name for w in words)
            }
            for side in (then, now)
        ]
        return differences.fact_difference(*chosen)

    def weights(identity: dict[str, Any]) -> int:
        return sum(name.startswith("the shape of weight") for name in identity["model"])

    dropped = storage.dropped if path == storage.source else set()
    if model := differences.model_difference(then, now):
        if differs("model", "the shape of weight") or weights(then) != weights(now):
            raise CheckpointError(
                f"{path} is from another model: {model}. Make the model what it was, or {_AFRESH}: "
                "each call of fit needs its own."
            )
        storage.refuse(f"{path} is from another model: {model}")
        dropped.add("comparison")
        kinds = [side["model"].get("the optimizer") for side in (then, now)]
        shapes = differs("model", "shape of optimizer", "number of trainable weights")
        if kinds[0] != kinds[1] or shapes or differs("settings", "`trainable` of weight"):
            dropped.add("optimizer")
            warn(f"The optimizer's state in {path} does not suit this model, so it starts afresh.")
    for name, fact in now["call"].items():
        if call := differences.fact_difference(then["call"], {name: fact}):
            about_data = name.startswith(("the number of rows", "the number of steps"))
            storage.refuse(f"{path} is from another call: {call}", about_data)
            dropped.add("rate" if name == FIRST_RATE else "readers")
    if data := differences.data_difference(then, now):
        storage.refuse(
            f"{path} was trained on other data: {data}, as in another fold or an unseeded split",
            about_data=True,
        )


def _open(given: Arguments, at_end: ExitStack) -> Storage:
    every, limit = given.checkpoint_every, given.time_limit
    if every != "epoch" and not (_is_number(every, numbers.Integral) and int(every) >= 1):
        raise InputError(f'checkpoint_every is {every!r}. Pass "epoch", or a number of steps.')
    if limit is not None and not (_is_number(limit, numbers.Real) and limit >= 0):
        raise InputError(f"time_limit is {limit!r}. Pass a number of seconds.")
    arguments.check_choice("resume_anyway", given.resume_anyway, False, True, "data")
    anyway = "data" if given.resume_anyway == "data" else bool(given.resume_anyway)
    storage = Storage(every=None if every == "epoch" else int(every), anyway=anyway)
    folders = []
    if given.checkpoint_dir is not None:
        storage.saves, storage.folder = True, Folder(given.checkpoint_dir, "checkpoint_dir")
        storage.folder.require_writable()
        at_end.enter_context(storage.folder.locked())
        folders.append(storage.folder)
    elif storage.every or limit is not None:
        raise InputError(
            f"{'checkpoint_every' if storage.every else 'time_limit'} saves checkpoints, but no "
            "folder is given for them. Pass checkpoint_dir too."
        )
    if given.resume_from is not None:
        folders.append(Folder(given.resume_from, "resume_from"))
    read = [(saved, folder) for folder in folders if (saved := folder.read_newest())]
    found = [(saved, folder) for saved, folder in read if "position" in saved]
    storage.identities = {str(folder.last_good): saved["identity"] for saved, folder in found}
    if found:
        storage.saved, folder = max(found, key=lambda pair: _progress(pair[0]))
        storage.variables, storage.source = storage.saved.pop("variables"), str(folder.last_good)
        storage.log_lengths = storage.saved.get("logs", {})
    elif read:  # a run that broke off before its first checkpoint has left only this
        storage.log_lengths = read[0][0]["logs"]
    elif given.resume_from is not None:
        raise CheckpointError(
            f"resume_from is {folders[-1].path}, which holds no checkpoint. Pass the "
            "checkpoint_dir of the earlier run, or None to train from the start."
        )
    return storage


def _progress(saved: Mapping[str, Any]) -> tuple[int, int]:
    return saved["position"]["total_steps"], saved["position"]["epoch"]


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
