"""Concordances: how often, of two rows, the one with the earlier event was given the higher risk.

Pairs are counted by sorting, never listed, so memory is linear in the rows.
"""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import censoring_survival
from tfdist.survival._outcomes import (
    Outcomes,
    one_number_a_row,
    require_choice,
)
from tfdist.survival._steps import StepCurves, Survival

Convention = Literal["adj_antolini", "antolini"]

_NO_PAIR = "No row outlasts an event, so there is no pair for a concordance."


def concordance_td(
    durations: ArrayLike,
    events: ArrayLike,
    survival: Survival,
    times: ArrayLike,
    *,
    convention: Convention = "adj_antolini",
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """Return Antolini's time-dependent concordance: 0.5 is chance, and 1 is perfect.

    To score one cause as the DeepHit paper does, pass `events == cause` and 1 minus that cause's
    cumulative incidence. For the exact score of a function of time, pass the distinct durations as
    `times`.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        survival: The predicted probabilities of no event, as (rows, times); or a function from a
            time to each row's probability. A value holds until the next time.
        times: The increasing times at which `survival` is given.
        convention: How to score ties, as in pycox's method of the same name. "antolini" scores
            equal predictions 0, and skips pairs of events at the same time.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    require_choice("convention", convention, Convention)
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    curves = StepCurves(survival, times, len(outcomes))
    if len(outcomes) < 2:
        raise InputError("A concordance compares pairs of rows, so it needs at least two.")
    order, duration, event, weight = _in_order_of_time(outcomes)
    had_event = event > 0
    column_of_row = curves.column_at(duration)
    # Each holds three counts of pairs: the other row's value is above the event's, equal, any.
    unequal, tied, both_events = np.zeros((3, 3))
    # Events that read the same column are scored together.
    for column in np.unique(column_of_row[had_event]):
        start, stop = np.searchsorted(column_of_row, [column, column + 1])
        values, is_event = curves[column][order[start:]], had_event[start:stop]
        own, later = values[: stop - start], values[stop - start :]
        of_events, of_own = weight[start:stop] * is_event, weight[start:stop]
        unequal += _count_against(own[is_event], of_own[is_event], later, weight[stop:])
        if len(own) == 1:
            both_events[1:] += of_own**2  # the row with itself
            continue
        time_rank, value_rank = _ranks(duration[start:stop]), _ranks(own)
        unequal += _count_unequal_times(time_rank, value_rank, of_events, of_own)
        tied += _count_in_groups(time_rank, value_rank, of_events, of_own - of_events)
        both_events += _count_in_groups(time_rank, value_rank, of_events, of_events)
    above, equal, pairs = unequal + tied
    if convention == "adj_antolini":
        # Pairs tied in time count in both orders. Two events score 1 if equal, else a half.
        alike, two_events = both_events[1:] - weight**2 @ had_event  # less each row with itself
        above += tied[0] + (equal + tied[1] + alike + two_events) / 2
        pairs += tied[2] + two_events
    return _concordant_fraction(above, pairs, weight, _NO_PAIR)


def harrell_concordance(
    durations: ArrayLike,
    events: ArrayLike,
    risk: ArrayLike,
    *,
    cause: int | None = None,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """Return Harrell's concordance, as lifelines defines it: 0.5 is chance, and 1 is perfect.

    Equal risks score a half. Of rows tied in time, only an event and a censored row form a pair.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        risk: A number for each row. A higher risk means an earlier event.
        cause: One cause to score, by Wolbers's definition: a row with another cause never has this
            one, so it should rank below every row that does. By default, any event.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    safety = -one_number_a_row("risk", risk, len(outcomes))
    order, duration, event, weight = _in_order_of_time(outcomes)
    own, competing = _own_and_competing(event, cause)
    time_rank = 2 * _ranks(np.where(competing, duration.max(), duration)) + ~own
    counts = _count_unequal_times(time_rank, _ranks(safety[order]), own * weight, weight)
    return _concordant_fraction(counts[0] + counts[1] / 2, counts[2], weight, _NO_PAIR)


def uno_concordance(
    durations: ArrayLike,
    events: ArrayLike,
    risk: ArrayLike,
    *,
    tau: float | None = None,
    cause: int | None = None,
    entry: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> float:
    """Return Uno's concordance, as in scikit-survival: Harrell's pairs, weighted for censoring.

    The censoring weights come from a Kaplan-Meier curve of these same rows.

    Args:
        durations: Each row's time to its event or to censoring.
        events: 0 for a censored row, else its cause, counted from 1.
        risk: A number for each row. A higher risk means an earlier event.
        tau: Only events before this time count. By default, all do.
        cause: One cause to score, by Wolbers's definition, as in the hazardous package. By default,
            any event.
        entry: For delayed entry, the time at which each row came under observation.
        weights: A weight above 0 for each row.
    """
    outcomes = Outcomes.checked(durations, events, entry, weights).scorable()
    safety = -one_number_a_row("risk", risk, len(outcomes))
    order, duration, event, of_row = _in_order_of_time(outcomes)
    value_rank, (own, competing) = _ranks(safety[order]), _own_and_competing(event, cause)
    followed = censoring_survival(outcomes, events_leave_first=True)(duration)
    counted = (duration < (np.inf if tau is None else tau)) & (followed > 0)
    weight, time_rank = 1 / np.where(counted, followed, np.inf), _ranks(duration)
    # Against the rows that outlast an event. A censored row outlasts the events of its own time.
    forwards = 2 * time_rank + (event == 0)
    counts = _count_unequal_times(forwards, value_rank, own * of_row * weight**2, of_row)
    if competing.any():
        # Against the rows that had another cause by then, with time running backwards.
        backwards = 2 * (time_rank.max() - time_rank) + competing
        weight = weight * of_row
        counts += _count_unequal_times(backwards, value_rank, own * weight, competing * weight)
    above, equal, pairs = counts
    no_pair = _NO_PAIR if tau is None else f"{_NO_PAIR} Raise tau, which is {tau:g}."
    return _concordant_fraction(above + equal / 2, pairs, of_row, no_pair)


def _in_order_of_time(outcomes: Outcomes) -> tuple[np.ndarray, ...]:
    """Return each row's number, duration, event and weight, sorted by duration.

    A row that enters late must not be paired with earlier events. So it appears a second time,
    censored at its entry and with a negative weight, which cancels exactly those pairs.
    """
    late = np.flatnonzero(outcomes.entry)
    columns = (
        np.append(np.arange(len(outcomes)), late),
        np.append(outcomes.durations, np.nextafter(outcomes.entry[late], np.inf)),
        np.append(outcomes.events, np.zeros_like(late)),
        np.append(outcomes.weights, -outcomes.weights[late]),
    )
    order = np.argsort(columns[1])
    return tuple(column[order] for column in columns)


def _concordant_fraction(
    concordant: float, pairs: float, weights: np.ndarray, no_pair: str
) -> float:
    if pairs < 1e-6 * np.abs(weights).min() ** 2:  # only rounding error from cancelled pairs
        raise InputError(no_pair)
    return float(concordant / pairs)


def _own_and_competing(event: np.ndarray, cause: int | None) -> tuple[np.ndarray, np.ndarray]:
    own = event > 0 if cause is None else event == cause
    if cause == 0 or not own.any():
        raise InputError(f"No row has cause {cause!r}. Pass the number of a cause, from 1.")
    return own, (event > 0) & ~own


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _count_against(
    events: np.ndarray, of_events: np.ndarray, later: np.ndarray, of_later: np.ndarray
) -> np.ndarray:
    if len(events) == 1:  # quicker than a sort
        sums = (later > events) @ of_later, (later == events) @ of_later, of_later.sum()
        return np.array(sums) * of_events
    order = np.argsort(later)
    weight_before = np.append(0, np.cumsum(of_later[order]))
    below, through = (
        weight_before[np.searchsorted(later[order], events, side)] @ of_events
        for side in ("left", "right")
    )
    pairs = weight_before[-1] * of_events.sum()
    return np.array([pairs - through, through - below, pairs])


def _count_unequal_times(
    time_rank: np.ndarray, value_rank: np.ndarray, early: np.ndarray, late: np.ndarray
) -> np.ndarray:
    """Count the pairs with unequal times whose later row's value is above, equal, and any.

    A pair's weight is its earlier row's `early` times its later row's `late`. Each pair is counted
    once, at the highest bit in which its two time ranks differ.
    """
    counts = np.zeros(3)
    for bit in range(int(time_rank.max()).bit_length()):
        is_late, group = (time_rank >> bit) & 1 == 1, time_rank >> (bit + 1)
        counts += _count_in_groups(group, value_rank, early * ~is_late, late * is_late)
    return counts


def _count_in_groups(
    group: np.ndarray, value_rank: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Count the (first, second) pairs within groups whose second value is above, equal, and any.

    `first` and `second` hold each row's weight in that position of a pair.
    """
    span, is_first = len(value_rank), first > 0
    floor = group.astype(np.int64) * span
    key = floor + value_rank
    seconds = np.flatnonzero(second)
    seconds = seconds[np.argsort(key[seconds])]
    sorted_keys, weight_before = key[seconds], np.append(0, np.cumsum(second[seconds]))
    start, below, through, stop = (
        weight_before[np.searchsorted(sorted_keys, bound[is_first])]
        for bound in (floor, key, key + 1, floor + span)
    )
    return np.stack([stop - through, through - below, stop - start]) @ first[is_first].astype(float)
