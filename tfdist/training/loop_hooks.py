"""Hooks that interrupt an epoch's steps so that the run can be saved."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

# The exit status that a shell reports for a process ended by SIGTERM.
SIGTERM_STATUS = 128 + signal.SIGTERM


@contextmanager
def deferring_sigterm(
    wanted: bool, terminate: Callable[[], None], terminated: Callable[[], bool]
) -> Iterator[None]:
    """If `wanted`, have SIGTERM call `terminate`, so that the block can save and end.

    If `terminated()` afterwards, call the handler that was there before, and exit.
    """
    before = signal.getsignal(signal.SIGTERM)
    in_main = threading.current_thread() is threading.main_thread()
    if not (wanted and in_main) or before == signal.SIG_IGN:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: terminate())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        if terminated() and callable(before):
            before(signal.SIGTERM, None)
    if terminated():
        raise SystemExit(SIGTERM_STATUS)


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
    """Hooks that `Runner` calls between chunks of steps. By default they never pause a run."""

    def steps_allowed(self) -> int:
        return sys.maxsize

    def after_chunk(self, done: int, logs: dict[str, Any], last: bool) -> None:
        """Note that `done` steps of the epoch have run. `last` means it now stops or pauses."""

    def wants_pause(self) -> Pause:
        return Pause.NONE
