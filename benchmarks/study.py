"""A study of five folds against one fit of the estimator, each a first call in a new process."""

from __future__ import annotations

import time

from absl import app, flags

import tfdist
from benchmarks.processes import apart
from benchmarks.ratios import summary

_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each contender.", lower_bound=1)
_BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax"], "Keras's backend.")
_TABLE = flags.DEFINE_string("table", None, "A CSV file with duration and event. Default: GBSG2.")


def seconds(backend: str, table: str | None, as_study: bool) -> float:
    """A study's time includes Cox regression, every interval, and the fit on all rows."""
    tfdist.setup(backend=backend)
    import pandas as pd
    from lifelines.datasets import load_gbsg2

    from tfdist.survival import DeepHitEstimator

    names = {"time": "duration", "cens": "event"}
    frame = pd.read_csv(table) if table else load_gbsg2().rename(columns=names)
    frame, began = frame.drop(columns="split", errors="ignore"), time.perf_counter()
    if as_study:
        repr(DeepHitEstimator().cross_validate(frame, verbose=0))
    else:
        DeepHitEstimator().fit(frame, verbose=0)
    return time.perf_counter() - began


def main(_: list[str]) -> None:
    pairs = [
        [apart(seconds, _BACKEND.value, _TABLE.value, as_study) for as_study in (True, False)]
        for _ in range(_ROUNDS.value)
    ]
    ratios = summary([study / fit for study, fit in pairs], None, 2)
    print(f"A study, {pairs[-1][0]:.1f} s, takes {ratios} times one fit (at most 2.5)")


if __name__ == "__main__":
    app.run(main)
