"""Cutting rows into folds for cross-validation."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from tfdist.errors import InputError

Fold = tuple[np.ndarray, np.ndarray]


def group_numbers(groups: Any, rows: int) -> np.ndarray:
    """Number each row's group from 0. With no `groups`, each row is a group of its own."""
    if groups is None:
        return np.arange(rows)
    labels = np.asarray(groups)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"groups has the shape {labels.shape}. Pass one label for each of {rows} rows."
        )
    labels = labels.ravel()
    names = labels.astype(str) if labels.dtype == object else labels
    if np.isin(labels.astype(str), ("nan", "None", "<NA>", "NaT")).any():
        raise InputError("groups has missing labels. Give each of those rows a group.")
    return np.unique(names, return_inverse=True)[1]


def random_folds(numbers: np.ndarray, count: int, seed: int) -> list[Fold]:
    """Return (training rows, held-out rows) for similar-sized folds that keep groups whole."""
    sizes = np.bincount(numbers)
    if len(sizes) < count:
        raise InputError(
            f"{count} folds need as many rows or groups, and there are {len(sizes)}. Pass fewer."
        )
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    # Dealt back and forth, so that no fold gets the largest group of every round.
    turn, place = np.divmod(np.arange(len(sizes)), count)
    fold_of = np.empty(len(sizes), int)
    fold_of[largest_first] = np.where(turn % 2, count - 1 - place, place)
    held = [fold_of[numbers] == fold for fold in range(count)]
    return [(np.flatnonzero(~rows), np.flatnonzero(rows)) for rows in held]


def folds_for(cv: Any, rows: int, y: Any, groups: Any, seed: int) -> list[Fold]:
    """Return checked folds for `cv`: a count, a scikit-learn splitter, or pairs of row indices."""
    of_row = group_numbers(groups, rows)
    if isinstance(cv, numbers.Integral) and int(cv) >= 2:
        return random_folds(of_row, int(cv), seed)
    if isinstance(cv, str) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise InputError(
            f"cv is {cv!r}. Pass a number of folds from 2, or a scikit-learn splitter."
        )
    try:
        pairs = cv.split(np.zeros((rows, 1)), y, groups) if hasattr(cv, "split") else cv
        every = np.arange(rows)
        folds = [(every[np.asarray(train)], every[np.asarray(held)]) for train, held in pairs]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"cv cannot split these {rows} rows ({error}). Pass another.") from error
    if not folds or not all(len(part) for fold in folds for part in fold):
        raise InputError("cv gives no folds, or a fold with no rows. Pass another.")
    for index, (train, held) in enumerate(folds):
        if np.intersect1d(of_row[train], of_row[held]).size:
            what, fix = ("row", "Pass another.") if groups is None else ("group", "Use GroupKFold.")
            raise InputError(f"In fold {index}, cv both trains on a {what} and holds it out. {fix}")
    return folds
