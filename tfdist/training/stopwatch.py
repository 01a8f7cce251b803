"""Adding up a call's time by activity."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from tfdist.planning.spent import Spent

Activity = Literal["compile", "input", "steps", "agreeing"]
Item = TypeVar("Item")


class Stopwatch:
    def __init__(self) -> None:
        self.began = time.monotonic()
        self.seconds: dict[Activity, float] = defaultdict(float)

    @contextmanager
    def on(self, activity: Activity) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds[activity] += time.monotonic() - began

    def waiting_for(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            with self.on("input"):
                item = next(items, None)
            if item is None:
                return
            yield item

    def read(self, exchanging: float | None) -> Spent:
        """Return the time spent so far. `exchanging` estimates the communication within steps."""
        seconds = self.seconds
        within = min(exchanging or 0.0, seconds["steps"])
        return Spent(
            compile=seconds["compile"],
            input=seconds["input"],
            compute=seconds["steps"] - within,
            communication=None if exchanging is None else within + seconds["agreeing"],
            other=time.monotonic() - self.began - sum(seconds.values()),
        )
