"""Threads that each train a model of their own, and take turns at running Python.

Tracing and callbacks change state that the whole process shares. So only the worker whose turn it
is runs Python, with its own global random generators, and the others wait or are on their devices.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfdist.data.resident import SharedTables
from tfdist.errors import InputError
from tfdist.planning.plan import Topology


class PythonLock:
    """A lock on running Python, which swaps the global random generators at each handover."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: Worker | None = None

    def take(self, worker: Worker) -> None:
        self._lock.acquire()
        if self._last is not worker:
            if self._last:
                self._last.generators = random.getstate(), np.random.get_state()
            random.setstate(worker.generators[0])
            np.random.set_state(worker.generators[1])
            self._last = worker

    def give_up(self) -> None:
        self._lock.release()


@dataclass(eq=False)
class Worker:
    """The thread of one run. Every tfdist call in that thread keeps to its device."""

    topology: Topology
    turns: PythonLock
    tables: SharedTables
    seed: int
    # The ids of frozen variables that other runs read too.
    shared_variables: Collection[int] = ()
    # Another thread sets these, to have the run end at once, or save a checkpoint and end.
    interrupted: bool = False
    terminated: bool = False
    generators: tuple[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        of_numpy = np.random.RandomState(self.seed % 2**32)
        self.generators = random.Random(self.seed).getstate(), of_numpy.get_state()

    def refuse_to_train_shared(self, trainable: Collection[Any]) -> None:
        """Raise `InputError` if a callback has unfrozen a variable that other runs use too."""
        for variable in trainable:
            if id(variable) in self.shared_variables:
                raise InputError(
                    f'The variable "{variable.path}" has been unfrozen, but other runs share it. '
                    "To fine-tune a layer, make or load it anew for each run."
                )

    @contextmanager
    def working(self) -> Iterator[None]:
        self.turns.take(self)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self.turns.give_up()


_current: ContextVar[Worker | None] = ContextVar("worker", default=None)


def current_worker() -> Worker | None:
    """Return this thread's worker, or None outside `fit_many`."""
    return _current.get()


@contextmanager
def others_may_run() -> Iterator[None]:
    """Let other workers run Python while this one waits for a device or a compiler."""
    worker = _current.get()
    if worker is None:
        yield
        return
    worker.turns.give_up()
    try:
        yield
    finally:
        worker.turns.take(worker)
