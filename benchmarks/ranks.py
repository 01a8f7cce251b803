"""Speed under mpirun, with one core a rank. Every turn is a job of its own."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys

from absl import app, flags

from benchmarks.ratios import summary

_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns for each contender.", lower_bound=1)
_TUNED = {"HOROVOD_CYCLE_TIME": "0", "OMPI_MCA_mpi_yield_when_idle": "1"}
# The ranks, what they run, and their environment.
_JOBS: dict[str, tuple[int, list[str], dict[str, str]]] = {
    "one rank": (1, ["wide:single", "cnn:single"], {}),
    "tfdist": (
        2,
        [f"{m}:{s}" for s in ("horovod", "multi_worker") for m in ("mlp", "wide", "cnn")],
        {},
    ),
    "two apart": (2, ["wide:single", "cnn:single"], {}),
    "plain": (2, ["mlp:tape"], {}),
    "tuned": (2, ["mlp:tape"], _TUNED),
}
# Two ranks that each train alone show what the machine allows.
_SCALED = [
    ("tfdist", "horovod", 0.9),
    ("tfdist", "multi_worker", None),
    ("two apart", "single", None),
]
# A title, ours, the peer, and the ratio of their step rates to reach.
_COMPARISONS = [
    ("horovod against plain Horovod", "tfdist mlp:horovod", "plain mlp:tape", 2),
    ("horovod against Horovod with our settings", "tfdist mlp:horovod", "tuned mlp:tape", None),
    ("multi_worker against plain Horovod", "tfdist mlp:multi_worker", "plain mlp:tape", 1),
    *(
        (
            f"weak scaling, {model}, {strategy}",
            f"{job} {model}:{strategy}",
            f"one rank {model}:single",
            target,
        )
        for job, strategy, target in _SCALED
        for model in ("wide", "cnn")
    ),
]


def main(_: list[str]) -> None:
    times: dict[str, list[float]] = {}
    for _round in range(_ROUNDS.value):
        for name, (ranks, tasks, environment) in _JOBS.items():
            command = ["mpirun", "-np", str(ranks), "--bind-to", "core", sys.executable]
            command += ["-m", "benchmarks.one_rank", *tasks]
            job = subprocess.run(
                command, env=os.environ | environment, capture_output=True, text=True
            )
            if job.returncode:
                sys.exit(job.stdout + job.stderr)
            for task, seconds in re.findall(r"(\S+) takes (\S+) s", job.stdout):
                times.setdefault(f"{name} {task}", []).append(float(seconds))

    print(f"{'Contender':<44}ms a step, median of {_ROUNDS.value} rounds")
    for name, rounds in times.items():
        print(f"{name:<44}{1e3 * statistics.median(rounds):8.3f}")
    print(f"\n{'Comparison':<44}ratio of step rates (range over rounds)")
    for title, ours, peer, target in _COMPARISONS:
        ratios = [theirs / mine for theirs, mine in zip(times[peer], times[ours], strict=True)]
        print(f"{title:<44}{summary(ratios, target, digits=2)}")


if __name__ == "__main__":
    app.run(main)
