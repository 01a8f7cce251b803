"""Scores of predicted survival curves, in pycox's conventions.

`survival[i, k]` is row i's curve at `times[k]`. Curves are steps: a value holds until the next
time, and the first value also stands for anything earlier.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError, TfdistError
from tfdist.survival._outcomes import as_outcomes


def concordance_td(
    durations: ArrayLike, events: ArrayLike, survival: ArrayLike, times: ArrayLike
) -> float:
    """Antolini's time-dependent concordance, with ties scored as by pycox's "adj_antolini".

    To score one cause, pass `events == cause` and 1 minus that cause's cumulative incidence.
    """
    duration, had_event, curves, grid = _checked(durations, events, survival, times)
    if len(duration) < 2:
        raise InputError("A concordance compares pairs of rows, so it needs at least two.")
    order = np.argsort(duration)
    duration, had_event = duration[order], had_event[order]
    column_of_row = _column_at(grid, duration)
    score = pairs = 0.0
    # Events that read the same column are scored together, by sorting and not pair by pair.
    for column in np.unique(column_of_row[had_event]):
        start, stop = np.searchsorted(column_of_row, [column, column + 1])
        values, is_event = curves[order[start:], column], had_event[start:stop]
        own, later = values[: stop - start], values[stop - start :]
        time_rank = np.unique(duration[start:stop], return_inverse=True)[1]
        value_rank = np.unique(own, return_inverse=True)[1]
        for part_score, part_pairs in (
            _score_against_later(own[is_event], later),
            _score_unequal_times(time_rank, value_rank, is_event),
            _score_equal_times(time_rank, value_rank, is_event),
        ):
            score, pairs = score + part_score, pairs + part_pairs
    if not pairs:
        raise InputError("No row outlasts an event, so there is no pair for a concordance.")
    return float(score / pairs)


def _score_against_later(events: np.ndarray, later: np.ndarray) -> tuple[float, float]:
    later, pairs = np.sort(later), len(events) * len(later)
    ranks = np.searchsorted(later, events, "left") + np.searchsorted(later, events, "right")
    return pairs - ranks.sum() / 2, pairs


def _score_unequal_times(
    time_rank: np.ndarray, value_rank: np.ndarray, is_event: np.ndarray
) -> tuple[float, float]:
    """Each pair is met once: at the highest bit in which its two time ranks differ."""
    score = pairs = 0.0
    for bit in range(int(time_rank.max()).bit_length()):
        is_late = (time_rank >> bit) & 1 == 1
        above, equal, total = _count_in_groups(
            time_rank >> (bit + 1), value_rank, is_event & ~is_late, is_late
        )
        score, pairs = score + above + equal / 2, pairs + total
    return score, pairs


def _score_equal_times(
    time_rank: np.ndarray, value_rank: np.ndarray, is_event: np.ndarray
) -> tuple[float, float]:
    """Pairs tied in time count in both orders. Two events score 1 if equal, else a half."""
    above, equal, mixed = _count_in_groups(time_rank, value_rank, is_event, ~is_event)
    _, alike, both = _count_in_groups(time_rank, value_rank, is_event, is_event)
    with_itself = int(is_event.sum())
    return 2 * above + equal + (alike + both) / 2 - with_itself, 2 * mixed + both - with_itself


def _count_in_groups(
    group: np.ndarray, value_rank: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[int, int, int]:
    """Of the (first, second) pairs within a group: those with second above, equal, and all."""
    span = len(value_rank)
    floor = group.astype(np.int64) * span
    key = floor + value_rank
    sorted_keys = np.sort(key[second])
    start, below, through, stop = (
        int(np.searchsorted(sorted_keys, bound[first]).sum())
        for bound in (floor, key, key + 1, floor + span)
    )
    return stop - through, through - below, stop - start


def integrated_brier_score(
    durations: ArrayLike,
    events: ArrayLike,
    survival: ArrayLike,
    times: ArrayLike,
    *,
    at: ArrayLike | None = None,
) -> float:
    """The censoring-weighted Brier score of any event, averaged over time by Simpson's rule.

    It is taken `at` these times: by default 100, evenly from the least to the greatest duration.
    The weights come from a Kaplan-Meier curve of the censoring in these same rows.
    """
    try:
        from scipy import integrate, stats
    except ModuleNotFoundError as error:
        raise TfdistError('The Brier score needs SciPy: pip install ".[survival]".') from error

    duration, had_event, curves, grid = _checked(durations, events, survival, times)
    if at is None and duration.min() == duration.max():
        raise InputError("Every duration is the same, so there is no span to integrate over.")
    points = np.linspace(duration.min(), duration.max(), 100) if at is None else _times(at, "at")
    if len(points) < 2:
        raise InputError("at needs two or more times to integrate over.")
    uncensored = stats.ecdf(stats.CensoredData.right_censored(duration, had_event)).sf.evaluate
    event_weight = had_event / uncensored(np.nextafter(duration, -np.inf))
    scores = []
    for point, column in zip(points, _column_at(grid, points), strict=True):
        alive = duration > point
        weight = np.where(alive, 1 / uncensored(point) if alive.any() else 0, event_weight)
        scores.append(np.average((alive - curves[:, column]) ** 2, weights=weight))
    return float(integrate.simpson(scores, x=points) / (points[-1] - points[0]))


def _column_at(grid: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.maximum(np.searchsorted(grid, times, side="right") - 1, 0)


def _times(values: ArrayLike, name: str) -> np.ndarray:
    times = np.asarray(values, np.float64)
    if times.ndim != 1 or not times.size or np.isnan(times).any() or (np.diff(times) <= 0).any():
        raise InputError(f"{name} must be a flat list of increasing times; got {times}.")
    return times


def _checked(
    durations: ArrayLike, events: ArrayLike, survival: ArrayLike, times: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    duration, event = as_outcomes(durations, events)
    curves, grid = np.asarray(survival), _times(times, "times")
    if curves.shape != (len(duration), len(grid)):
        raise InputError(
            f"survival has shape {curves.shape}, but there are {len(duration)} durations and "
            f"{len(grid)} times. Pass one row a subject and one column a time."
        )
    broken = np.flatnonzero(~np.isfinite(curves).all(axis=1))
    if broken.size:
        raise InputError(f"survival[{broken[0]}] holds NaN or infinity. Did training diverge?")
    if not event.any():
        raise InputError("Every row is censored. A score needs at least one event.")
    return duration, event > 0, curves, grid
