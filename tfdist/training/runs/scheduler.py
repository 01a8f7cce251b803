"""Giving each free device, on any rank, the next run, until all have ended."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Sequence
from typing import Any

import keras

from tfdist.cluster.joining import join, joined_hardware
from tfdist.cluster.team import Team
from tfdist.data.bookmark import global_generators, set_global_generators
from tfdist.errors import RunsFailed, warn_or_raise
from tfdist.model.state import state_of
from tfdist.planning.job_checks import check_job
from tfdist.planning.machine_checks import check_machine
from tfdist.planning.strategy import one_device_each
from tfdist.training import arguments
from tfdist.training.alignment import broadcast_state
from tfdist.training.loop_hooks import deferring_sigterm
from tfdist.training.progress import RunsProgress
from tfdist.training.runs import transfer
from tfdist.training.runs.pool import Outcome, Pool
from tfdist.training.runs.run import Run, shared_variables

_POLL_SECONDS = 0.05


def run_all(runs: Sequence[Run], verbose: int | str, max_parallel: int | None) -> list[Outcome]:
    """Return each run's outcome, in order. Under a launcher, every rank gets all of them.

    Raises:
        RunsFailed: If any run fails, once the others have ended.
    """
    arguments.check_counts(1, max_parallel=max_parallel)
    backend = keras.backend.backend()
    team, hardware = join(backend).team, joined_hardware(backend)
    with team.call():
        verbose = arguments.verbosity(verbose, team)
        warn_or_raise(check_machine(hardware) + check_job(hardware))
        pool = Pool(one_device_each(hardware)[:max_parallel], shared_variables(runs))
        seeds = _agree_on_start(team, runs)
        devices = sum(team.gather("counting its devices", pool.free))
        epochs = [run.arguments.get("epochs", 1) for run in runs]
        progress = RunsProgress(verbose, epochs, devices)
        saves = any(run.arguments.get("checkpoint_dir") is not None for run in runs)
        generators = global_generators()
        try:
            with deferring_sigterm(saves, pool.terminate, lambda: pool.terminated):
                outcomes = _share_out(team, pool, runs, seeds, progress)
        finally:
            pool.close()
            progress.close()
            set_global_generators(generators)
        for index, outcome in outcomes.items():
            if outcome.rank != team.rank:
                outcomes[index] = transfer.load_state(outcome, runs[index].model)
    in_order = [outcomes[index] for index in range(len(runs))]
    if errors := {index: each.error for index, each in enumerate(in_order) if each.error}:
        raise RunsFailed(errors, [each.history for each in in_order]) from next(
            iter(errors.values())
        )
    return in_order


def _agree_on_start(team: Team, runs: Sequence[Run]) -> list[int]:
    """Give every rank the chief's initial weights, and return the chief's seed for each run."""
    fix = "Pass the same runs on every rank."
    team.require_same("the runs", {"their number": len(runs)}, fix)
    states = [state_of(run.model, "train") for run in runs]
    broadcast_state(
        team, {f"{n} of run {i}": v for i, state in enumerate(states) for n, v in state.items()}
    )
    given = [run.arguments.get("seed") for run in runs]
    seeds = [random.getrandbits(32) if seed is None else int(seed) for seed in given]
    return list(team.from_chief("choosing seeds", seeds))


def _share_out(
    team: Team, pool: Pool, runs: Sequence[Run], seeds: Sequence[int], progress: RunsProgress
) -> dict[int, Outcome]:
    """Hand runs to free devices until all have ended, and return the outcomes by index.

    All ranks get the same reports, so they make the same assignments.
    """
    waiting, outcomes = deque(range(len(runs))), dict[int, Outcome]()
    ended: dict[int, Outcome] = {}
    while True:
        packed = {
            i: transfer.to_message(each, runs[i].model)
            for i, each in ended.items()
            if team.size > 1
        }
        own = {"free": pool.free, "epochs": pool.epochs(), "ended": packed}
        reports: list[dict[str, Any]] = team.gather(
            "sharing out runs", own | {"terminated": pool.terminated}
        )
        for rank, report in enumerate(reports):
            if rank != team.rank:
                ended |= {
                    i: transfer.from_message(each, rank) for i, each in report["ended"].items()
                }
        outcomes |= ended
        for index, outcome in ended.items():
            progress.ended(index, outcome.history, outcome.error, pool.terminated)
        running = {index: done for each in reports for index, done in each["epochs"].items()}
        progress.advance(running)
        if any(report["terminated"] for report in reports):
            pool.terminate()
            waiting.clear()
        if not (waiting or running):
            return outcomes
        # One for each rank first, so that a few runs spread over the hosts.
        free = sorted((n, rank) for rank, each in enumerate(reports) for n in range(each["free"]))
        for _, rank in free[: len(waiting)]:
            index = waiting.popleft()
            if rank == team.rank:
                pool.start(index, runs[index], seeds[index], rank)
        ended = pool.collect(_POLL_SECONDS)
