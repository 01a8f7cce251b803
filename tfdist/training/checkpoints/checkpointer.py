"""When a run is saved, what goes into the checkpoint, and how it is restored."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import numpy as np

from tfdist.data.bookmark import Bookmark, global_generators, set_global_generators
from tfdist.engines.workers import current_worker
from tfdist.model.calls import Mode
from tfdist.model.unallocated import is_lazy
from tfdist.training.call import Call
from tfdist.training.checkpoints import logs as log_files
from tfdist.training.checkpoints.callback_state import CallbackState
from tfdist.training.checkpoints.resuming import Storage
from tfdist.training.checkpoints.step_state import StepState, compiled_with
from tfdist.training.checkpoints.values import DeferredValue, digest, is_plain
from tfdist.training.loop_hooks import LoopHooks, Pause, deferring_sigterm
from tfdist.training.runner import Runner


@dataclass
class RunPosition:
    """A run's position: its epoch, stage and step. The loop keeps it up to date."""

    epoch: int
    stage: Literal["begin", "training", "validation"] = "begin"
    steps: int = 0  # of this epoch
    total_steps: int = 0
    # The logs after those steps; before an epoch begins, the previous epoch's.
    logs: dict[str, Any] | None = None
    stop_training: bool = False
    history: list[tuple[int, dict[str, Any]]] = field(default_factory=list)


class Checkpointer(LoopHooks):
    """The loop hooks that save a run and restore it.

    Nothing is saved without a `checkpoint_dir`, and nothing is restored without a checkpoint.
    """

    def __init__(
        self,
        call: Call,
        runners: tuple[Runner, Runner | None],
        storage: Storage,
        identity: dict[str, Any],
        deadline: float,
    ) -> None:
        self._call, (self._training, self._validation) = call, runners
        self._storage, self._identity, self._deadline = storage, identity, deadline
        for runner in filter(None, runners):
            runner.loop_hooks = self
        self.at = RunPosition(0)
        self._built_for = compiled_with(call.model)
        # These two are made by `begin`, if the run is saved or resumed.
        self._callbacks: CallbackState
        self._step: StepState
        # The global generators as they were before an epoch's `on_epoch_begin` ran a second time.
        self._generators: Any = None
        self._terminated = False
        self._recorded: dict[str, int] = {}
        # The seeds and read position before validation, saved instead if it is interrupted.
        self._before_validation: tuple[dict[str, Any], Bookmark] | None = None

    def begin(self, epoch: int) -> RunPosition:
        """Restore any checkpoint, and return the position to start from.

        Call it after `on_train_begin`. `epoch` is where a new run starts.
        """
        call, storage, saved = self._call, self._storage, self._storage.saved
        self.at = RunPosition(**saved["position"]) if saved else RunPosition(epoch)
        if not (storage.saves or saved):
            return self.at
        runners: dict[Mode, Runner] = {"train": self._training}
        runners |= {"test": self._validation} if self._validation else {}
        self._callbacks = CallbackState(call.model, call.callbacks)
        start = self._identity["settings"]
        self._step = StepState(
            call, runners, self._callbacks, start, self._built_for, self._refuse_resume
        )
        lost = self._restore_callbacks() if saved else []
        if saved:
            log_files.replay_history(call.model, call.callbacks, self.at.history)
        for each in lost:
            self._refuse_resume(f"{each}, which a checkpoint cannot hold")
        self._resume_reading()
        if saved:
            self._restore_model(verify=self.at.stage == "begin")
            self._generators = global_generators()
        log_files.drop_unsaved_rows(call.callbacks, storage.log_lengths, self.at.epoch)
        if storage.folder and not saved and (lengths := log_files.log_lengths(call.callbacks)):
            storage.folder.write({"logs": lengths})  # in case the run dies before a checkpoint
        return self.at

    def epoch_has_begun(self) -> None:
        """Mark the epoch as begun. On resuming mid-epoch, undo the repeated `on_epoch_begin`.

        Otherwise a callback could, for example, lower the learning rate twice.
        """
        if self.at.stage == "begin":
            self.at.stage, self.at.logs = "training", None
        else:
            self._restore_callbacks()
            self._restore_model(verify=True)
            set_global_generators(self._generators)
        self._storage.saved = self._storage.variables = None
        self._recorded = {name: len(v) for name, v in self._call.model.history.history.items()}

    def validation_begins(self) -> None:
        self.at.stage = "validation"
        if self._storage.saves and self._validation:
            variables = self._variables().items()
            seeds = {name: v.numpy() for name, v in variables if "seed_generator" in v.name}
            self._before_validation = seeds, self._validation.feed.bookmark(0)

    def epoch_has_ended(self, logs: dict[str, Any]) -> None:
        at, self._before_validation = self.at, None
        # Callbacks are handed a copy of the logs, to which they add.
        recorded = self._call.model.history.history
        fresh = {k: v[-1] for k, v in recorded.items() if len(v) > self._recorded.get(k, 0)}
        at.history.append((at.epoch, fresh))
        at.epoch, at.stage, at.steps, at.logs = at.epoch + 1, "begin", 0, logs

    def save_epoch(self, last: bool) -> None:
        if last or self._storage.every is None:
            self.save()

    def steps_allowed(self) -> int:
        every = self._storage.every
        if every is None or self.at.stage == "validation":
            return super().steps_allowed()
        return every - self.at.total_steps % every

    def after_chunk(self, done: int, logs: dict[str, Any], last: bool) -> None:
        at = self.at
        if at.stage == "validation":
            return
        at.total_steps += done - at.steps
        at.steps, at.logs = done, logs
        if self._storage.every and at.total_steps % self._storage.every == 0 and not last:
            self.save()

    def wants_pause(self) -> Pause:
        """Return the reason to pause now, if any: SIGTERM or the time limit.

        The time limit lets a validation finish, or the run could never get past a long one.
        """
        late = self.at.stage != "validation" and time.monotonic() >= self._deadline
        worker = current_worker()
        if self._terminated or (worker and worker.terminated and self._storage.saves):
            return Pause.TERMINATED
        return Pause.OUT_OF_TIME if late else Pause.NONE

    def save(self) -> None:
        if not self._storage.saves:
            return
        self._training.step.release()
        step = self._step.read()
        at, team, folder = self.at, self._call.team, self._storage.folder
        seeds, validation = self._before_validation or ({}, None)
        if self._validation and validation is None:
            validation = self._validation.feed.bookmark(0)
        training = self._training.feed.bookmark(at.steps)
        reader = {
            "training": vars(training),
            "validation": validation and vars(validation),
            "generators": global_generators(),
        }
        readers = [reader]
        if self._call.sharded:
            readers = team.gather_and_scatter(
                "saving", reader, lambda all: [all] + [None] * (team.size - 1)
            )
        if folder is None:
            return
        position = vars(at) | {
            "logs": at.logs and _plain(at.logs),
            "history": [(epoch, _plain(logs)) for epoch, logs in at.history],
            "stop_training": bool(self._call.model.stop_training),
        }
        variables = {name: DeferredValue(variable) for name, variable in self._variables().items()}
        folder.write(
            {
                "identity": self._identity,
                "position": position,
                "readers": readers,
                "callbacks": self._callbacks.read(),
                "step": step,
                "logs": log_files.log_lengths(self._call.callbacks),
                "variables": variables | seeds,
            }
        )

    def finish(self) -> None:
        """Save into `checkpoint_dir` a run that was already finished in `resume_from`."""
        folder, team = self._storage.folder, self._call.team
        lacks_it = folder is not None and str(folder.last_good) != self._storage.source
        if self._storage.saved and team.from_chief("saving", lacks_it):
            self.save()

    def catching_sigterm(self) -> AbstractContextManager[None]:
        return deferring_sigterm(self._storage.saves, self._terminate, lambda: self._terminated)

    def _terminate(self) -> None:
        self._terminated = True

    def _variables(self) -> dict[str, Any]:
        return self._call.state(self._training)

    def _refuse_resume(self, difference: str, about_data: bool = False) -> None:
        source = self._storage.source
        self._storage.refuse(f"{source} cannot be resumed exactly. {difference}", about_data)

    def _resume_reading(self) -> None:
        call, saved = self._call, self._storage.saved
        readers = {}
        if saved and "readers" not in self._storage.dropped:
            # Unless each has its own rows, the ranks' readers are all alike.
            readers = saved["readers"][call.team.rank if call.sharded else 0]
        for runner, name in ((self._validation, "validation"), (self._training, "training")):
            if runner:
                mark = Bookmark(**(readers.get(name) or {"samples": []}))
                with call.team.without_stall_timeout():
                    runner.feed.resume(mark)
                if mark.differs:
                    self._refuse_resume(
                        f"The {name} data does not come as it did: it is other data, or what "
                        "shuffles or augments it has no seed",
                        about_data=True,
                    )
        # Mid-epoch, a loader that uses the global RNGs had already drawn for batches read ahead.
        # For such a loader, keep the RNG states that the replay has left.
        in_pass = readers and not readers["training"]["epoch_ended"]
        at_pass = readers["training"]["generators"] if in_pass else None
        if at_pass is None or digest(at_pass) == digest(global_generators()):
            set_global_generators(readers.get("generators"))

    def _restore_callbacks(self) -> list[str]:
        """Restore the callbacks and their changes to the step. Return what was not restorable."""
        saved = self._storage.saved
        assert saved is not None
        if step := saved.get("step"):  # format 1 has none
            compares = "comparison" not in self._storage.dropped
            self._step.restore(step if compares else step | {"latest": None})
        return self._callbacks.restore(saved["callbacks"])

    def _restore_model(self, verify: bool) -> None:
        storage, model = self._storage, self._call.model
        assert storage.saved is not None
        if verify and "step" in storage.saved and "comparison" not in storage.dropped:
            self._step.verify(storage.saved["step"])
        for name, variable in self._variables().items():
            stored = (storage.variables or {}).get(name)
            is_dropped = ("optimizer" in storage.dropped and name.startswith("optimizer")) or (
                "rate" in storage.dropped and variable.name == "learning_rate"
            )
            if stored is None or is_dropped or stored.shape != tuple(variable.shape):
                continue
            if is_lazy(variable):
                variable.store(stored)  # the engine reads it when it gives the variable memory
            else:
                variable.assign(np.asarray(stored, keras.backend.standardize_dtype(variable.dtype)))
        self._call.broadcast_state(self._training)
        model.stop_training = self.at.stop_training


def _plain(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if is_plain(value)}
