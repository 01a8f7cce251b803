"""Hooks that interrupt an epoch's steps so that the run can be saved."""

from __future__ import annotations

import signal
import sys
from enum import IntEnum
from typing import Any

# The exit status that a shell reports for a process ended by SIGTERM.
SIGTERM_STATUS = 128 + signal.SIGTERM


class Pause(IntEnum):
    """A reason to save and leave a run. If the ranks differ, the greatest wins."""

    NONE = 0
    OUT_OF_TIME = 1
    TERMINATED = 2


class Paused(Exception):
    """Raised when the ranks have agreed to save the run and leave it."""

    def __init__(self, reason: Pause) -> None:
        self.reason = reason


class LoopHooks:
    """Hooks that `Runner` calls between runs of steps. The defaults never limit or pause a run."""

    def steps_allowed(self) -> int:
        return sys.maxsize

    def after_run(self, done: int, logs: dict[str, Any], last: bool) -> None:
        """Note that `done` steps of the epoch have run. `last` means it now stops or pauses."""

    def wants_pause(self) -> Pause:
        return Pause.NONE
