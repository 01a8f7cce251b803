"""Concordances: how often, of two rows, the one with the earlier event was given the higher risk.

Pairs are counted by sorting, never listed, so memory is linear in the rows.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._observed import still_followed
from tfdist.survival._outcomes import (
    needing_extra,
    one_number_a_row,
    require_choice,
    scorable_outcomes,
)
from tfdist.survival._steps import Steps, Survival

Convention = Literal["adj_antolini", "antolini"]

_NO_PAIR = "No row outlasts an event, so there is no pair for a concordance."


def concordance_td(
    durations: ArrayLike,
    events: ArrayLike,
    survival: Survival,
    times: ArrayLike,
    *,
    convention: Convention = "adj_antolini",
) -> float:
    """Antolini's time-dependent concordance, with ties scored as by pycox's method of that name.

    To score one cause as the DeepHit paper does, pass `events == cause` and 1 minus that cause's
    cumulative incidence. For the exact score of a function of time, pass the distinct durations.
    """
    require_choice("convention", convention, Convention)
    duration, event = scorable_outcomes(durations, events)
    curves = Steps(survival, times, len(event))
    if len(duration) < 2:
        raise InputError("A concordance compares pairs of rows, so it needs at least two.")
    order = np.argsort(duration)
    duration, had_event = duration[order], event[order] > 0
    column_of_row = curves.column_at(duration)
    # Pairs in which the second row's value is above the event's, equal to it, and all of them.
    unequal, tied, both_events = np.zeros((3, 3))
    # Events that read the same column are scored together.
    for column in np.unique(column_of_row[had_event]):
        start, stop = np.searchsorted(column_of_row, [column, column + 1])
        values, is_event = curves[column][order[start:]], had_event[start:stop]
        own, later = values[: stop - start], values[stop - start :]
        unequal += _count_against(own[is_event], later)
        if len(own) == 1:
            both_events[1:] += 1  # the row with itself
            continue
        time_rank, value_rank = _ranks(duration[start:stop]), _ranks(own)
        unequal += _count_unequal_times(time_rank, value_rank, is_event)
        tied += _count_in_groups(time_rank, value_rank, is_event, ~is_event)
        both_events += _count_in_groups(time_rank, value_rank, is_event, is_event)
    above, equal, pairs = unequal + tied
    if convention == "adj_antolini":
        # Pairs tied in time count in both orders. Two events score 1 if equal, else a half.
        alike, two_events = both_events[1:] - had_event.sum()  # less each row with itself
        above += tied[0] + (equal + tied[1] + alike + two_events) / 2
        pairs += tied[2] + two_events
    if not pairs:
        raise InputError(_NO_PAIR)
    return float(above / pairs)


def harrell_concordance(
    durations: ArrayLike, events: ArrayLike, risk: ArrayLike, *, cause: int | None = None
) -> float:
    """Harrell's concordance, by lifelines. A higher risk means an earlier event.

    Equal risks score a half. Of rows tied in time, only an event and a censored row are a pair.
    For one `cause` it is Wolbers's: a row with another cause never has this one, so it should rank
    below every row that does.
    """
    with needing_extra():
        from lifelines.utils import concordance_index

    duration, event = scorable_outcomes(durations, events)
    safety = -one_number_a_row("risk", risk, len(event))
    own, competing = _own_and_competing(event, cause)
    try:
        return float(concordance_index(np.where(competing, duration.max(), duration), safety, own))
    except ZeroDivisionError:
        raise InputError(_NO_PAIR) from None


def uno_concordance(
    durations: ArrayLike,
    events: ArrayLike,
    risk: ArrayLike,
    *,
    tau: float | None = None,
    cause: int | None = None,
) -> float:
    """Uno's concordance, as in scikit-survival: Harrell's pairs, weighted for censoring.

    Only events before `tau` count, by default all. The weights come from a Kaplan-Meier curve of
    the censoring in these same rows. For one `cause` it is Wolbers's, as in hazardous.
    """
    duration, event = scorable_outcomes(durations, events)
    safety = -one_number_a_row("risk", risk, len(event))
    order = np.argsort(duration)  # searches are quicker in order
    duration, event, value_rank = duration[order], event[order], _ranks(safety[order])
    own, competing = _own_and_competing(event, cause)
    followed = still_followed(duration, event > 0, events_leave_first=True)(duration)
    counted = (duration < (np.inf if tau is None else tau)) & (followed > 0)
    weight, time_rank = 1 / np.where(counted, followed, np.inf), _ranks(duration)
    # Against the rows that outlast an event. A censored row outlasts the events of its own time.
    counts = _count_unequal_times(2 * time_rank + (event == 0), value_rank, own * weight**2)
    if competing.any():
        # Against the rows that had another cause by then, with time running backwards.
        backwards = 2 * (time_rank.max() - time_rank) + competing
        counts += _count_unequal_times(backwards, value_rank, own * weight, competing * weight)
    above, equal, pairs = counts
    if not pairs:
        raise InputError(_NO_PAIR if tau is None else f"{_NO_PAIR} Raise tau, which is {tau:g}.")
    return float((above + equal / 2) / pairs)


def _own_and_competing(event: np.ndarray, cause: int | None) -> tuple[np.ndarray, np.ndarray]:
    own = event > 0 if cause is None else event == cause
    if cause == 0 or not own.any():
        raise InputError(f"No row has cause {cause!r}. Pass the number of a cause, from 1.")
    return own, (event > 0) & ~own


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _count_against(events: np.ndarray, later: np.ndarray) -> np.ndarray:
    pairs = len(events) * len(later)
    if len(events) == 1:  # quicker than a sort
        return np.array(
            [np.count_nonzero(later > events), np.count_nonzero(later == events), pairs]
        )
    later = np.sort(later)
    below, through = (np.searchsorted(later, events, side).sum() for side in ("left", "right"))
    return np.array([pairs - through, through - below, pairs])


def _count_unequal_times(
    time_rank: np.ndarray, value_rank: np.ndarray, early: np.ndarray, late: Any = True
) -> np.ndarray:
    """A pair weighs its earlier row's `early` times its later row's `late`.

    Each pair is met once: at the highest bit in which its two time ranks differ.
    """
    counts = np.zeros(3)
    for bit in range(int(time_rank.max()).bit_length()):
        is_late, group = (time_rank >> bit) & 1 == 1, time_rank >> (bit + 1)
        counts += _count_in_groups(group, value_rank, early * ~is_late, late * is_late)
    return counts


def _count_in_groups(
    group: np.ndarray, value_rank: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Of the (first, second) pairs within a group: those with second above, equal, and all.

    `first` and `second` weigh each row in that place of a pair.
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
