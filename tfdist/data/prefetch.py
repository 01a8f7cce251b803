"""Reading ahead while the device works."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from typing import Any, TypeVar

Item = TypeVar("Item")

# A loader that is merely slow gets this long to deliver the batch that it is working on.
_LONG_WAIT_SECONDS = 2.0


def bounded_map(
    pool: Executor, function: Callable[[Any], Item], arguments: Iterable[Any], ahead: int
) -> Iterator[Item]:
    """Yield what `pool.map` would, at most `ahead` calls in advance, then shut the pool down."""
    pending: deque[Future[Item]] = deque()
    try:
        for argument in arguments:
            pending.append(pool.submit(function, argument))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Stalled(Exception):
    """Raised when the run stops waiting for a loader that has not delivered."""


def waiting(
    items: Generator[Item | None, None, None], gives_up: Callable[[], bool]
) -> Generator[Item, None, None]:
    """Yield the items from `prefetched`. Raise `Stalled` if `gives_up()` during a long wait."""
    with closing(items):
        for item in items:
            if item is not None:
                yield item
            elif gives_up():
                raise Stalled


def prefetched(items: Iterator[Item], ahead: int = 2) -> Generator[Item | None, None, None]:
    """Yield `items`, read ahead on another thread, and a None for every long wait."""
    ready: queue.SimpleQueue[Item | BaseException | None] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(ahead), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put(item := next(items, None))
                if item is None:
                    return
        except BaseException as error:
            ready.put(error)

    # A daemon, and waited for only briefly, so that a blocked loader cannot hold up Ctrl-C.
    producer = threading.Thread(target=produce, name="tfdist-prefetch", daemon=True)
    producer.start()
    try:
        while True:
            try:
                item = ready.get(timeout=_LONG_WAIT_SECONDS)
            except queue.Empty:
                yield None
                continue
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        producer.join(timeout=1)
