"""A thread on each rank that notices a failed, dead or stalled rank, and ends the job.

The main thread cannot do this: it may be inside a collective, which nothing interrupts. The chief's
thread relays messages between the other ranks.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, NoReturn

from tfdist.cluster import links
from tfdist.cluster.stalls import Activity, Status, find_stall

_BEAT_SECONDS = 0.5
# Time for the main thread to raise by itself, or to finish printing, before the process is ended.
_FAILURE_GRACE_SECONDS, _DEATH_GRACE_SECONDS = 10.0, 2.0


class Watchdog:
    def __init__(self, rank: int, size: int, peers: links.Links) -> None:
        self._rank, self._size, self._peers = rank, size, peers
        self._sending = threading.Lock()
        # Set by the main thread.
        self.call: int | None = None
        self.timeout = 300.0
        self.activity: tuple[Activity, float] = "away", time.monotonic()
        self.count_exchanges: Callable[[], int] = int
        # Set by the watch thread. Failures are keyed by call number.
        self.failures: dict[int, tuple[str, float]] = {}
        self.death: tuple[str, float] | None = None
        self.left: set[int] = set()
        self._heard = {peer: (Status("away", 0), time.monotonic()) for peer in peers}
        self._stall_named = False
        self._pid = os.getpid()
        atexit.register(self._end_if_crashed)  # `leave` is registered only once joining succeeds
        threading.Thread(target=self._run, name="tfdist-watch", daemon=True).start()

    def announce(self, *message: Any, but: int | None = None) -> None:
        with self._sending:
            for peer, link in list(self._peers.items()):
                if peer != but:
                    with suppress(OSError):  # the next read detects a dead peer
                        links.send(link, message)

    def _run(self) -> None:
        next_beat = 0.0
        while self._peers or len(self.left) < self._size:
            ready = wait(list(self._peers.values()), max(0, next_beat - time.monotonic()))
            for peer in [peer for peer, link in self._peers.items() if link in ready]:
                self._read(peer)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + _BEAT_SECONDS
                self._end_if_overdue()
                status = self._status()
                self.announce("beat", *status)
                self._judge(status)

    def _read(self, peer: int) -> None:
        try:
            message = links.receive(self._peers[peer])
        except (EOFError, OSError):
            del self._peers[peer], self._heard[peer]
            if len(self.left) == self._size or (peer in self.left and self._rank == 0):
                return
            message = "dead", f"rank {peer} has died, perhaps killed or out of memory."
        now = time.monotonic()
        match message:
            case "beat", *status:
                self._heard[peer] = Status(*status), now
                return
            case "failed", call, text:
                self.failures.setdefault(call, (text, now))
            case "dead", text:
                self.death = self.death or (text, now)
            case "left", rank:
                self.left.add(rank)
        self.announce(*message, but=peer)

    def _status(self) -> Status:
        activity, since = self.activity
        seconds = time.monotonic() - since
        stuck = activity == "stepping" and seconds > self.timeout / 2
        return Status(activity, seconds, self.count_exchanges() if stuck else sys.maxsize)

    def _judge(self, own: Status) -> None:
        now = time.monotonic()
        statuses = {
            peer: status._replace(silence=now - heard_at)
            for peer, (status, heard_at) in self._heard.items()
            # Other ranks check only the chief, and only once it has gone silent.
            if self._rank == 0 or now - heard_at > self.timeout
        }
        stall = find_stall({**statuses, self._rank: own}, self.timeout) if statuses else None
        if stall and stall.fatal:
            self._end(stall.message)
        if stall and not self._stall_named and self._rank <= 1:
            print(f"tfdist: {stall.message}", file=sys.stderr, flush=True)
        self._stall_named = stall is not None

    def _end_if_overdue(self) -> None:
        now, call = time.monotonic(), self.call
        if not threading.main_thread().is_alive():  # another thread may hold up `atexit`
            self._end_if_crashed()
        if self.death and now - self.death[1] > _DEATH_GRACE_SECONDS:
            self._end(self.death[0])
        if call in self.failures and now - self.failures[call][1] > _FAILURE_GRACE_SECONDS:
            self._end(self.failures[call][0])

    def _end(self, cause: str) -> NoReturn:
        print(f"tfdist: rank {self._rank} ends, because {cause}", file=sys.stderr)
        self._exit(cause)

    def _end_if_crashed(self) -> None:
        if os.getpid() == self._pid and (error := _uncaught_exception()) is not None:
            cause = f"rank {self._rank} of {self._size} failed with {type(error).__name__}."
            print(f"tfdist: {cause}", file=sys.stderr)
            self._exit(cause)

    def _exit(self, cause: str) -> NoReturn:
        """Notify the other ranks and exit with no clean-up, since MPI's would wait for them."""
        try:
            self.announce("dead", cause)
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)

    def leave(self) -> None:
        """Wait for all ranks to finish, since the frameworks treat an early exit as a crash.

        Python hides the status of `sys.exit` from `atexit`, so a rank that exits with a failure
        waits too. Any rank that still needs this one stops at once.
        """
        if os.getpid() != self._pid:
            return
        self._end_if_crashed()
        self.announce("left", self._rank)
        self.left.add(self._rank)
        name_at = time.monotonic() + self.timeout
        while running := set(range(self._size)) - self.left:
            if time.monotonic() > name_at and self._rank == min(self.left):
                name_at = math.inf
                waiting = f"has ended its script, and waits for rank {min(running)} to end too"
                print(f"tfdist: rank {self._rank} {waiting}.", file=sys.stderr, flush=True)
            time.sleep(0.02)


def _uncaught_exception() -> BaseException | None:
    """Return the already printed exception that ended the script, or None."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    # Test runners leave the exceptions that they catch there too, but further down the stack.
    return error if error.__traceback__.tb_frame.f_back is None else None
