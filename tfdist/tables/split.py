"""Assign each row to training, validation or test."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfdist.errors import InputError
from tfdist.tables.subjects import outcome_of_subjects
from tfdist.tables.table import Table, category_key

TRAIN, VALIDATION, TEST = PARTS = "train", "validation", "test"
HELD_OUT_SHARE = 0.2

_PART_OF_LABEL = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}


def looks_like_split(table: Table, column: str) -> bool:
    if table.is_typed(column):
        return False
    parts = {_PART_OF_LABEL.get(category_key(cell)) for cell in table.text(column).categories}
    return TRAIN in parts and None not in parts


def assign_parts(
    table: Table,
    column: str | None,
    events: np.ndarray,
    subjects: np.ndarray,
    causes: Sequence[object],
    seed: int,
) -> np.ndarray:
    """Return each row's part: from `column` if there is one, and otherwise drawn by `seed`.

    `subjects` numbers each row's subject from 0. All the rows of a subject get one part.
    """
    rng, outcomes = np.random.default_rng(seed), outcome_of_subjects(subjects, events)
    of_subject = np.full(len(outcomes), TRAIN, dtype=object)
    if column is None:
        _hold_out(of_subject, TEST, outcomes, rng)
    else:
        column = table.find(column, "Check --split.")
        given = table.map(column, lambda cell: _PART_OF_LABEL.get(category_key(cell), ""))
        table.refuse(column, given == "", "A split is train, val or test.")
        of_subject[:] = given[np.unique(subjects, return_index=True)[1]]
        table.refuse(
            column,
            given != of_subject[subjects],
            "An earlier row with the same --id is in another part, which would inflate every "
            "score. Put each subject in one part, or leave out --split.",
        )
    if not (of_subject == VALIDATION).any():
        _hold_out(of_subject, VALIDATION, outcomes, rng)
    parts = of_subject[subjects]

    fix = f'Check column "{column}", or leave out --split.' if column else "It needs more events."
    for part in PARTS:
        if not events[parts == part].any():
            raise InputError(
                f"{table.source} has no event among its {(parts == part).sum()} {part} rows. {fix}"
            )
    untrained = np.setdiff1d(events[events > 0], events[parts == TRAIN])
    if untrained.size:
        cause = causes[untrained[0] - 1]
        raise InputError(f"{table.source} has no train row with cause {cause}. {fix}")
    return parts


def _hold_out(parts: np.ndarray, part: str, events: np.ndarray, rng: np.random.Generator) -> None:
    """Move a share of each outcome's training subjects to `part`, so it gets rare causes too."""
    for event in np.unique(events):
        drawn = rng.permutation(np.flatnonzero((parts == TRAIN) & (events == event)))
        parts[drawn[: round(HELD_OUT_SHARE * len(drawn))]] = part
