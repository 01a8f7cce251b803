"""Finding the rank that stalls a job, from each rank's last reported status."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

# away: outside tfdist. alone: in work that needs no other rank. busy: in a call's Python code.
# stepping: in a compiled run of steps. waiting: waiting for the other ranks.
Activity = Literal["away", "alone", "busy", "stepping", "waiting"]

# A rank reports several times in this span, unless it is frozen.
_SILENT_SECONDS = 2.0
# A long step with no rank to blame is usually compiling.
_COMPILING_SECONDS = 900.0
_LEAST_PATIENCE_SECONDS = 15.0


class Status(NamedTuple):
    activity: Activity
    seconds: float  # spent in this activity
    exchanges: int = 0  # collectives started; the others wait for the rank with the fewest
    silence: float = 0.0  # seconds since this status was received


class Stall(NamedTuple):
    message: str
    fatal: bool


def find_stall(statuses: Mapping[int, Status], timeout: float) -> Stall | None:
    silent = [rank for rank, status in statuses.items() if status.silence > _SILENT_SECONDS]
    heard = {rank: status for rank, status in statuses.items() if rank not in silent}

    def doing(activity: Activity) -> list[int]:
        return [rank for rank, status in heard.items() if status.activity == activity]

    held = [heard[rank].seconds for rank in doing("waiting") + doing("stepping")]
    seconds, most = max(held, default=0), max((s.exchanges for s in heard.values()), default=0)
    if seconds < timeout:
        return None
    behind = [
        rank for rank in doing("stepping") if doing("waiting") or heard[rank].exchanges < most
    ]
    suspects = {
        "it does not answer, so it may be frozen, swapping, or cut off from the network": silent,
        "it is in a callback, or reading its data": doing("busy"),
        "it is inside a step": behind,
        "it is predicting its own rows, or reading its data up to a checkpoint": doing("alone"),
        "it has not yet made this call of tfdist, which every rank must": doing("away"),
        "the ranks are all inside one step": doing("stepping") * (seconds > _COMPILING_SECONDS),
    }
    for cause, ranks in suspects.items():
        if ranks:
            # Outside a call the user's script runs, and may take any time.
            overdue = seconds > timeout + max(timeout, _LEAST_PATIENCE_SECONDS)
            names = " and ".join(f"rank {rank}" for rank in ranks[:8])
            return Stall(
                f"{names} has stalled the job for {seconds:.0f} s: {cause}. If that is as it "
                "should be, raise stall_timeout.",
                fatal=overdue and ranks not in (doing("away"), doing("alone")),
            )
    return None
