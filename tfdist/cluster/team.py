"""Joint decisions among ranks. Every rank makes the same calls in order, on its main thread."""

from __future__ import annotations

import atexit
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tfdist.cluster import links
from tfdist.cluster.stalls import Activity
from tfdist.cluster.watchdog import Watchdog
from tfdist.errors import JobError

# Maps the list of every rank's value to the list of every rank's answer.
Decide = Callable[[list[Any]], Sequence[Any]]

_EVERY_RANK = (
    "Every rank must make the same calls of tfdist.fit, evaluate and predict; for a call on one "
    'rank alone, pass strategy="single".'
)


class Team:
    """The interface for coordinating ranks, implemented here for a single process."""

    rank, size = 0, 1

    def gather_and_scatter(self, topic: str, value: Any, decide: Decide) -> Any:
        """Send `value` to the chief, which runs `decide` on all values; return this rank's answer.

        `topic` names the exchange, to detect and report ranks that are out of step.
        """
        return decide([value])[0]

    @contextmanager
    def call(self, stall_timeout: float | None = None) -> Iterator[None]:
        """Wrap a call that all ranks make. Without `stall_timeout`, the previous one applies."""
        yield

    @contextmanager
    def stepping(self, count_exchanges: Callable[[], int]) -> Iterator[None]:
        yield

    @contextmanager
    def without_stall_timeout(self) -> Iterator[None]:
        """Wrap work that needs no other rank, and may keep the others waiting indefinitely."""
        yield

    def broadcast(self, data: bytes) -> bytes:
        """Return the chief's bytes, sent by the bulk transport. All ranks pass the same length."""
        return data

    def gather(self, topic: str, value: Any) -> list[Any]:
        values: list[Any] = self.agree(topic, value, list)
        return values

    def agree(self, topic: str, value: Any, merge: Callable[[list[Any]], Any]) -> Any:
        return self.gather_and_scatter(topic, value, lambda values: [merge(values)] * self.size)

    def from_chief(self, topic: str, value: Any) -> Any:
        return self.agree(topic, value if self.rank == 0 else None, lambda values: values[0])

    def require_same(self, what: str, facts: Mapping[str, Any], fix: str) -> None:
        """Raise JobError on every rank if any rank's `facts` differ from the chief's."""
        if self.size > 1 and (
            difference := self.agree(f"comparing {what}", dict(facts), first_difference)
        ):
            raise JobError(f"The ranks disagree on {what}: {difference}. {fix}")


def first_difference(facts: list[dict[str, Any]]) -> str | None:
    for rank, theirs in enumerate(facts):
        for name in {**facts[0], **theirs}:
            own, chiefs = theirs.get(name, "absent"), facts[0].get(name, "absent")
            if own != chiefs:
                return f"{name} is {own} on rank {rank}, but {chiefs} on rank 0"
    return None


class Ranks(Team):
    """A team of several processes, which coordinate through the chief over TCP."""

    def __init__(self, rank: int, size: int, peers: links.Links, watch: Watchdog) -> None:
        self.rank, self.size, self._peers, self._watch = rank, size, peers, watch
        self._calls = 0
        self._bulk: links.Broadcast = bytes
        # Messages of the next call, from ranks that have given up on this one.
        self._early: dict[int, Any] = {}

    def gather_and_scatter(self, topic: str, value: Any, decide: Decide) -> Any:
        if self.rank:
            with self._doing("waiting"):
                self._send(0, topic, value)
                return self._receive(0, topic)
        with self._doing("waiting"):
            values = [value, *(self._receive(peer, topic) for peer in self._peers)]
        answers = decide(values)
        with self._doing("waiting"):
            for peer in self._peers:
                self._send(peer, topic, answers[peer])
        return answers[0]

    @contextmanager
    def call(self, stall_timeout: float | None = None) -> Iterator[None]:
        watch = self._watch
        if watch.call is not None:  # a nested call, from a callback
            yield
            return
        self._calls += 1
        watch.call, watch.timeout = self._calls, stall_timeout or watch.timeout
        try:
            with self._doing("busy"):
                yield
        except BaseException as error:
            text = "".join(traceback.format_exception(error)).rstrip()
            watch.announce("failed", self._calls, f"rank {self.rank} has failed:\n{text}")
            raise
        finally:
            watch.call = None

    @contextmanager
    def stepping(self, count_exchanges: Callable[[], int]) -> Iterator[None]:
        self._watch.count_exchanges = count_exchanges
        try:
            with self._doing("stepping"):
                yield
        finally:
            self._watch.count_exchanges = int

    @contextmanager
    def without_stall_timeout(self) -> Iterator[None]:
        with self._doing("alone"):
            yield

    def start(self, bulk: links.Broadcast) -> None:
        """Set the bulk broadcast, and arrange to wait for the other ranks at exit.

        Call it after the frameworks have started, so that the wait precedes their shutdown.
        """
        self._bulk = bulk
        atexit.register(self._watch.leave)

    def broadcast(self, data: bytes) -> bytes:
        with self._doing("stepping"):
            return self._bulk(data)

    @contextmanager
    def _doing(self, activity: Activity) -> Iterator[None]:
        before, _ = self._watch.activity
        self._watch.activity = activity, time.monotonic()
        try:
            yield
        finally:
            self._watch.activity = before, time.monotonic()

    def _send(self, peer: int, topic: str, value: Any) -> None:
        try:
            links.send(self._peers[peer], (self._calls, topic, value))
        except OSError:
            raise self._stopped(f"rank {peer} has died.") from None

    def _receive(self, peer: int, topic: str) -> Any:
        link = self._peers[peer]
        while True:
            # Checked first: what the peer sent before it failed or left must still be read.
            trouble = self._trouble(peer)
            message = self._early.pop(peer, None)
            if message is None and link.poll(0.1):
                try:
                    message = links.receive(link)
                except (EOFError, OSError):
                    time.sleep(0.2)  # gives the watch thread time to learn the cause
                    raise self._stopped(self._trouble(peer) or f"rank {peer} has died.") from None
            if message and message[0] == self._calls:
                break
            if message and message[0] > self._calls:
                self._early[peer] = message
                time.sleep(0.02)
            if trouble and (message is None or peer in self._early):
                raise self._stopped(trouble)
        if message[1] != topic:
            raise JobError(
                f"Rank {peer} is {message[1]}, while rank {self.rank} is {topic}. {_EVERY_RANK}"
            )
        return message[2]

    def _trouble(self, peer: int) -> str | None:
        watch = self._watch
        if found := watch.failures.get(self._calls) or watch.death:
            return found[0]
        return f"rank {peer} has ended its script. {_EVERY_RANK}" if peer in watch.left else None

    def _stopped(self, cause: str) -> JobError:
        return JobError(f"Rank {self.rank} stops, because {cause}")
