"""Reading ahead while the device works."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

Item = TypeVar("Item")


def results_in_order(
    pool: Executor, function: Callable[[Any], Item], arguments: Iterable[Any], ahead: int
) -> Generator[Item, None, None]:
    """`pool.map` with at most `ahead` calls in waiting. It shuts the pool down at the end."""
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


def prefetched(items: Iterator[Item], ahead: int = 2) -> Iterator[Item]:
    """The same items, none of which may be None, produced by another thread."""
    pool = ThreadPoolExecutor(1, "tfdist-prefetch")
    results = results_in_order(pool, lambda _: next(items, None), itertools.count(), ahead)
    with closing(results):
        while (item := next(results)) is not None:
            yield item
