"""The setup that `fit`, `evaluate` and `predict` share."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from tfdist.cluster.joining import join, joined_hardware
from tfdist.cluster.team import Team
from tfdist.data.arrays import ArraySource
from tfdist.data.batch import PART_NAMES, Batch
from tfdist.data.rank_sources import ShardedSource, same_on_all_ranks
from tfdist.data.shares import part_sizes
from tfdist.data.source import DEFAULT_BATCH_SIZE, NoRows, ReadOptions, Source
from tfdist.data.sources import open_source, open_split
from tfdist.engines import create_engine
from tfdist.engines.base import Workload
from tfdist.engines.workers import current_worker
from tfdist.errors import InputError, TfdistWarning, warn, warn_or_raise
from tfdist.hardware.description import Hardware
from tfdist.hardware.detect import detect_hardware
from tfdist.model.calls import Mode
from tfdist.model.inputs import shape_mismatch
from tfdist.model.padding import require_harmless_padding
from tfdist.model.state import build_eagerly, describe_model, state_of
from tfdist.planning.facts import Request
from tfdist.planning.job_checks import check_job
from tfdist.planning.machine_checks import check_machine
from tfdist.planning.plan import Topology
from tfdist.planning.strategy import spans_ranks
from tfdist.training import arguments
from tfdist.training.alignment import broadcast_state
from tfdist.training.arguments import Arguments
from tfdist.training.callbacks import flatten_callbacks, writes_output
from tfdist.training.overrides import refuse_overrides
from tfdist.training.runner import Runner
from tfdist.training.stopwatch import Stopwatch

_MODES: dict[str, Mode] = {"fit": "train", "evaluate": "test", "predict": "predict"}


@contextmanager
def open_call(function: str, given: Arguments) -> Iterator[Call]:
    """Yield a checked `Call`, and clean up after it. Under a launcher, all ranks must enter."""
    together = spans_ranks(given.strategy) and current_worker() is None
    team = join(keras.backend.backend()).team if together else Team()
    with team.call(arguments.stall_timeout(given, team.size)), ExitStack() as stack:
        if team.rank and keras.config.is_interactive_logging_enabled():
            keras.config.disable_interactive_logging()  # silences Keras's callbacks
            stack.callback(keras.config.enable_interactive_logging)
        call = Call(function, given, team, stack)
        refuse_overrides(given.model, function)
        yield call


def hardware_for(strategy: Any) -> Hardware:
    return (joined_hardware if spans_ranks(strategy) else detect_hardware)(keras.backend.backend())


def _checked_strategy(function: str, strategy: Any) -> tuple[Any, Hardware]:
    if worker := current_worker():  # `fit_many` has checked the machine
        return worker.topology, detect_hardware(keras.backend.backend())
    hardware = hardware_for(strategy)
    warn_or_raise(check_machine(hardware, strategy) + check_job(hardware, strategy))
    if function == "fit" and hardware.processes > 1 and not spans_ranks(strategy):
        warn(
            f"Each of the {hardware.processes} processes that {hardware.launcher} started "
            'trains a model of its own. To train one together, pass strategy="auto".'
        )
    return strategy, hardware


class Call:
    """One call of `fit`, `evaluate` or `predict`: its checked model, callbacks and engine."""

    def __init__(self, function: str, given: Arguments, team: Team, at_end: ExitStack) -> None:
        self._given, self.at_end, self.stopwatch = given, at_end, Stopwatch()
        arguments.check_model(given.model, function)
        arguments.check_micro_batch_size(given.micro_batch_size)
        self.model, self.team, self.mode = given.model, team, _MODES[function]
        self.verbose = arguments.verbosity(given.verbose, team)
        self.callbacks = flatten_callbacks(given.callbacks)
        if team.rank:
            self.callbacks = [each for each in self.callbacks if not writes_output(each)]
        self.sharded = bool(given.sharded_input) and team.size > 1
        # Predictions of one's own rows need no other rank.
        self._apart = self.sharded and self.mode == "predict"

        strategy, hardware = _checked_strategy(function, given.strategy)
        self._hardware, asked = hardware, given.micro_batch_size
        self._micro_batch_size = None if isinstance(asked, str) else int(asked)
        # Once set, later steps of the call use it too, so validation runs on training's devices.
        self.topology: Topology | None = None
        self.engine = create_engine(
            self.model, hardware, "single" if self._apart else strategy, given.compression
        )
        fix = "Pass the same on every rank; batch_size is that of the global batch."
        team.require_same("the arguments", arguments.shared_facts(function, given), fix)

    def open(self, data: Batch, reading: ReadOptions) -> Source:
        own = None
        with self._opening():
            own = open_source(data, self._for_this_rank(reading))
        return self._across_ranks(own, reading.prefix)

    def open_split(
        self, data: Batch, fraction: float, training: ReadOptions, validation: ReadOptions
    ) -> tuple[Source, Source]:
        kept = held_out = None
        with self._opening():
            training, validation = map(self._for_this_rank, (training, validation))
            kept, held_out = open_split(data, fraction, training, validation, self.sharded)
        return self._across_ranks(kept, ""), self._across_ranks(held_out, validation.prefix)

    def runner(
        self,
        mode: Mode,
        source: Source,
        reading: ReadOptions,
        needs_state: bool = False,
        one_epoch: bool = False,
    ) -> Runner:
        """Make the `Runner` for one mode and source, and check that the ranks' models agree.

        `needs_state` creates all variables now, even for an eager model. `one_epoch` marks a brief
        run, which may compile less.
        """
        model, team = self.model, self.team
        steps = arguments.capped("steps", reading.steps, keras.config.max_steps_per_epoch())
        if self._apart:
            assert isinstance(source, ShardedSource)
            source, team = source.local_source(), Team()
        elif isinstance(source, ShardedSource):
            source.on_padding = partial(require_harmless_padding, model)
            # The step is checked on one rank's rows.
            if source.has_rows and (
                error := shape_mismatch(model, source.local_source().example, reading.prefix)
            ):
                raise error
        request = Request(
            strategy=self.engine.requested,
            micro_batch_size=self._micro_batch_size,
            steps=(steps or source.batches) if one_epoch else None,
            keep=self.topology,
        )
        runner = Runner(
            model,
            self.engine,
            Workload(mode, source, reading.prefix),
            self._hardware,
            request,
            steps,
            self.callbacks,
            team,
            self.stopwatch,
        )
        self.topology = runner.plan.topology
        self.at_end.callback(runner.close)
        if model.run_eagerly and (needs_state or self.team.size > 1):
            build_eagerly(model, mode, source.example)
        if self.team.size > 1:
            plan = runner.plan
            facts = describe_model(model, mode) | {"the strategy": plan.strategy}
            facts |= {"XLA": plan.xla, "the step's need of rows": runner.step.wants}
            facts |= {"the rows of a micro-batch": str(plan.micro_batch_size)}
            facts |= {f"the dtype of {n}": v.dtype for n, v in state_of(model, mode).items()}
            fix = "Build, adapt and compile it alike on every rank, not by the rank's own rows."
            self.team.require_same("the model", facts, fix)
        if self._apart:
            self.at_end.enter_context(self.team.without_stall_timeout())
        return runner

    def validation_arguments(self, source: Source) -> dict[str, Any]:
        """Return the data and sizes with which Keras's `fit` would call `evaluate`."""
        given, data = self._given, self._given.validation_data
        if data is None:
            held_out = source.local_source() if isinstance(source, ShardedSource) else source
            assert isinstance(held_out, ArraySource)
            data = tuple(held_out.table)
        return dict(zip(PART_NAMES, Batch.unpack(data), strict=True)) | {
            "batch_size": given.validation_batch_size or given.batch_size,
            "steps": given.validation_steps,
        }

    def state(self, runner: Runner) -> dict[str, Any]:
        return state_of(self.model, self.mode) | dict(runner.step.extra_variables)

    def broadcast_state(self, runner: Runner) -> None:
        """Copy the chief's state to every rank, overriding what their scripts or callbacks did."""
        if self.team.size > 1:
            broadcast_state(self.team, self.state(runner))

    @contextmanager
    def _opening(self) -> Iterator[None]:
        with self.stopwatch.on("input"), ExitStack() as stack:
            if self.sharded:
                stack.enter_context(suppress(NoRows))
            if self.sharded and self.team.rank:  # the chief cannot warn of rows that it lacks
                stack.enter_context(
                    warnings.catch_warnings(action="default", category=TfdistWarning)
                )
            yield

    def _for_this_rank(self, reading: ReadOptions) -> ReadOptions:
        ranks, size = self.team.size, reading.batch_size
        if not self.sharded:
            return reading
        if size is not None and size < ranks:
            raise InputError(
                f"{reading.prefix}batch_size is {size}, which leaves some of the {ranks} ranks no "
                f"row in any batch. It is that of the global batch: pass at least {ranks}."
            )
        sizes = part_sizes(size or max(DEFAULT_BATCH_SIZE, ranks), ranks)
        own = sizes[self.team.rank]
        # Given only a number of steps, arrays are cut into that many batches.
        by_steps = size is None and reading.steps
        return replace(reading, batch_size=None if by_steps else own, default_batch_size=own)

    def _across_ranks(self, own: Source | None, prefix: str) -> Source:
        if self.sharded:
            return ShardedSource(own, self.team, prefix)
        assert own is not None
        return same_on_all_ranks(own, self.team, prefix)
