"""Bootstrap confidence intervals for any score."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._curves import Curves
from tfdist.survival._outcomes import Outcomes


def bootstrap_interval(
    score: Callable[..., Any],
    *columns: ArrayLike | Curves | Outcomes,
    resamples: int = 200,
    confidence: float = 0.95,
    seed: int = 0,
    groups: ArrayLike | None = None,
) -> np.ndarray:
    """Return a percentile bootstrap interval, (low, high), for `score(*columns)`.

    The interval is widened, if need be, to include the score of the original rows. A resample that
    cannot be scored, such as one with no event, is skipped. If a tenth or more are skipped, the
    interval is NaN.

    Args:
        score: A function of the columns that returns a number or an array.
        *columns: Arrays or `Curves` with the same rows, which are drawn with replacement.
        resamples: The number of resamples.
        confidence: The confidence level, between 0 and 1.
        seed: Fixes the resamples.
        groups: A label for each row, such as its subject. Rows with one label are drawn together.
    """
    if resamples < 2 or not 0 < confidence < 1:
        raise InputError(
            f"Got {resamples} resamples and a confidence of {confidence}. Pass at least 2, and a "
            "number between 0 and 1."
        )
    arrays: list[Any] = [c if isinstance(c, Curves | Outcomes) else np.asarray(c) for c in columns]
    estimate, rng = score(*arrays), np.random.default_rng(seed)
    draw = _drawer(len(arrays[0]), groups)
    scores = np.full((resamples, *np.shape(estimate)), np.nan)
    for number in range(resamples):
        drawn = draw(rng)
        with contextlib.suppress(InputError):
            scores[number] = score(*(array[drawn] for array in arrays))
    enough = np.isnan(scores).mean(axis=0) < 0.1
    tails = [(1 - confidence) / 2, (1 + confidence) / 2]
    low, high = np.nanquantile(np.where(enough, scores, 0), tails, axis=0)
    return np.where(enough, [np.minimum(low, estimate), np.maximum(high, estimate)], np.nan)


def _drawer(rows: int, groups: ArrayLike | None) -> Callable[[np.random.Generator], np.ndarray]:
    """Return a function that resamples the groups with replacement, and returns their rows."""
    labels = np.arange(rows) if groups is None else np.asarray(groups)
    if labels.shape != (rows,):
        raise InputError(f"groups has shape {labels.shape}. Pass a value for each of {rows} rows.")
    group = np.unique(labels, return_inverse=True)[1]

    def draw(rng: np.random.Generator) -> np.ndarray:
        count = group.max() + 1
        times_drawn = np.bincount(rng.integers(count, size=count), minlength=count)
        return np.repeat(np.arange(rows), times_drawn[group])

    return draw
