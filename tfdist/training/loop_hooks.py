"""Where an epoch's steps must come to a halt, so that the run can be saved."""

from __future__ import annotations

import signal
import sys
from enum import IntEnum
from typing import Any

# What a shell reports of a process that SIGTERM has ended.
SIGTERM_STATUS = 128 + signal.SIGTERM


class Pause(IntEnum):
    """Of the ranks' reasons, the greatest counts."""

    NONE = 0
    OUT_OF_TIME = 1
    TERMINATED = 2


class Paused(Exception):
    """The ranks have agreed to save the run and leave it."""

    def __init__(self, reason: Pause) -> None:
        self.reason = reason


class LoopHooks:
    """These make none."""

    def steps_allowed(self) -> int:
        return sys.maxsize

    def after_run(self, done: int, logs: dict[str, Any], last: bool) -> None:
        """`done` steps of the epoch have run. They are the `last` if it now stops or pauses."""

    def wants_pause(self) -> Pause:
        return Pause.NONE
