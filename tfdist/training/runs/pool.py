"""The runs that are under way in this process: a thread for each, on a device of its own."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from tfdist.data.resident import SharedTables
from tfdist.engines.workers import PythonLock, Worker
from tfdist.model.state import state_of
from tfdist.planning.plan import Topology
from tfdist.training.runs.run import Run


@dataclass(frozen=True)
class Outcome:
    """How a run ended, on the rank that trained it."""

    rank: int
    history: keras.callbacks.History | None = None
    # What the run's work returned beside the history.
    result: Any = None
    error: BaseException | None = None
    # From another rank: the values that this rank's model is yet to be given.
    state: Any = None


class _Running(NamedTuple):
    run: Run
    worker: Worker
    thread: threading.Thread
    earlier_history: Any


class Pool:
    def __init__(self, topologies: Sequence[Topology], shared_variables: Collection[int]) -> None:
        self._free, self._shared_variables = list(topologies), shared_variables
        self._turns, self._tables = PythonLock(), SharedTables()
        self._running: dict[int, _Running] = {}
        self._ended: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()
        self.terminated = False

    @property
    def free(self) -> int:
        return len(self._free)

    def start(self, index: int, run: Run, seed: int, rank: int) -> None:
        worker = Worker(self._free.pop(0), self._turns, self._tables, seed, self._shared_variables)
        apply_settings = _keras_settings()

        def work() -> None:
            try:
                with worker.working():
                    apply_settings()
                    try:
                        history, result = run.train()
                    finally:
                        _to_default_device(run.model, worker)
                outcome = Outcome(rank, history, result)
            except BaseException as error:
                outcome = Outcome(rank, error=error)
            self._ended.put((index, outcome))

        # A daemon, so that a second Ctrl-C ends the process even if a loader blocks.
        thread = threading.Thread(target=work, name=f"tfdist-run-{index}", daemon=True)
        self._running[index] = _Running(run, worker, thread, getattr(run.model, "history", None))
        thread.start()
        if self.terminated:
            self.terminate()

    def collect(self, seconds: float) -> dict[int, Outcome]:
        """Wait up to `seconds` for a run to end, free its device, and return {index: outcome}."""
        with suppress(queue.Empty):
            index, outcome = self._ended.get(timeout=seconds)
            self._free.append(self._running.pop(index).worker.topology)
            return {index: outcome}
        return {}

    def epochs(self) -> dict[int, int]:
        """Return how many epochs each run under way has finished."""
        return {index: _epochs_of(running) for index, running in self._running.items()}

    def terminate(self) -> None:
        """Tell each run to end, saving a checkpoint if it has a `checkpoint_dir`."""
        self.terminated = True
        for run, worker, *_ in list(self._running.values()):
            worker.interrupted = run.arguments.get("checkpoint_dir") is None
            worker.terminated = True

    def close(self) -> None:
        """Interrupt what still runs, and wait until every model holds its own weights again."""
        for running in self._running.values():
            running.worker.interrupted = True
        for running in self._running.values():
            if running.thread.ident is not None:
                running.thread.join()


def _epochs_of(running: _Running) -> int:
    history = getattr(running.run.model, "history", None)
    epochs = [] if history is running.earlier_history else getattr(history, "epoch", [])
    return epochs[-1] + 1 if epochs else 0


def _keras_settings() -> Callable[[], None]:
    """Return a function that copies this thread's thread-local Keras settings to another thread."""
    config = keras.config
    policy, flash = config.dtype_policy(), config.is_flash_attention_enabled()
    logs, filters = config.is_interactive_logging_enabled(), config.is_traceback_filtering_enabled()

    def apply() -> None:
        config.set_dtype_policy(policy)
        if flash is False:
            config.disable_flash_attention()
        if not logs:
            config.disable_interactive_logging()
        if not filters:
            config.disable_traceback_filtering()

    return apply


def _to_default_device(model: keras.Model, worker: Worker) -> None:
    """Move a model to JAX's default device, since JAX cannot combine models on different ones.

    An ensemble of the trained models needs this.
    """
    if worker.topology.backend == "jax" and not worker.topology.devices[0].endswith(":0"):
        for variable in state_of(model, "train").values():
            if id(variable) not in worker.shared_variables:
                variable.assign(variable.numpy())
