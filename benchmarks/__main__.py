"""Run every contender in turn, round after round, and print the ratios of their step times."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from absl import app, flags

import tfdist

_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns for each contender.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 3, "Timed epochs in a turn.", lower_bound=1)

_TUNED = ("keras, 32 steps a call", "keras, 32 steps a call, XLA")
# Ours, the peers (the fastest one counts), and the ratio to reach.
_COMPARISONS = [
    ("tfdist", ("keras",), 10),
    ("tfdist", _TUNED, 3),
    ("tfdist, callbacks and progress", ("keras",), 10),
    ("tfdist, callbacks and progress", _TUNED, 3),
    ("tfdist, mirrored", ("keras, mirrored",), 10),
    ("tfdist, tf.data", ("keras, 32 steps a call, tf.data",), None),
    ("tfdist", ("bare XLA loop",), None),
]


def main(_: list[str]) -> None:
    tfdist.setup(cpu_devices=2)
    from benchmarks.contenders import make_contenders
    from benchmarks.workload import STEPS

    with tempfile.TemporaryDirectory() as folder:
        contenders = make_contenders(Path(folder))
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _round in range(_ROUNDS.value):
            for name, contender in contenders.items():
                ends = contender(1 + _EPOCHS.value)  # the first epoch compiles, and is not timed
                times[name].append((ends[-1] - ends[0]) / (_EPOCHS.value * STEPS))

    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    print(f"\n{'Contender':<34}ms a step, median of {_ROUNDS.value} rounds")
    for name, seconds in medians.items():
        print(f"{name:<34}{1e3 * seconds:7.3f}")
    print(f"\n{'Contender':<32}{'against':<33}times as fast (range over rounds)")
    for ours, peers, target in _COMPARISONS:
        peer = min(peers, key=medians.__getitem__)
        ratios = [theirs / mine for theirs, mine in zip(times[peer], times[ours], strict=True)]
        ratio = statistics.median(ratios)
        verdict = f"  target {target}: {'met' if ratio >= target else 'MISSED'}" if target else ""
        print(f"{ours:<32}{peer:<33}{ratio:5.1f} ({min(ratios):.1f} to {max(ratios):.1f}){verdict}")


if __name__ == "__main__":
    app.run(main)
