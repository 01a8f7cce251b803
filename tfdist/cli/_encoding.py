"""Turn feature columns into a matrix, by statistics that are learnt once and saved as JSON."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tfdist.errors import InputError, warn

MAX_CATEGORIES = 100
MAX_MATRIX_CELLS = 250_000_000


@dataclass(frozen=True)
class Numeric:
    """A standardised number, followed by a 0/1 mark of missing cells if training had any."""

    name: str
    median: float
    mean: float
    scale: float
    clip: float
    mark_missing: bool

    @classmethod
    def learn(cls, name: str, values: np.ndarray) -> Numeric:
        median, missing = float(np.nanmedian(values)), np.isnan(values)
        filled = np.where(missing, median, values)
        with np.errstate(over="ignore"):
            mean, scale = float(filled.mean()), float(filled.std())
        if not np.isfinite(scale):
            raise InputError(f'Column "{name}" holds numbers too large to scale. Correct them.')
        # Clipped at five standard deviations, so that one outlier cannot decide a prediction.
        return cls(name, median, mean, scale or 1.0, clip=5.0, mark_missing=bool(missing.any()))

    @property
    def width(self) -> int:
        return 1 + self.mark_missing

    def encode(self, cells: pd.Series) -> np.ndarray:
        scaled = ((cells.fillna(self.median) - self.mean) / self.scale).clip(-self.clip, self.clip)
        return np.column_stack([scaled, cells.isna()][: self.width])


@dataclass(frozen=True)
class Categorical:
    """One 0/1 column a level. A missing cell is the level ""; an unseen one sets no column."""

    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode(self, cells: pd.Series) -> np.ndarray:
        exact = {level: index for index, level in enumerate(self.levels)}
        folded = {level.casefold(): index for level, index in exact.items()}
        if len(folded) < len(exact):
            folded = {}  # Letter case told levels apart in training, as in genotypes AA and Aa.
        known = [exact.get(cell, folded.get(cell.casefold(), -1)) for cell in cells.cat.categories]
        index = np.array(known)[cells.cat.codes]
        unseen = cells[index < 0]
        if len(unseen):
            warn(
                f'Column "{self.name}" has a value that no training row had in {len(unseen):,} of '
                f'its rows, first "{unseen.iloc[0][:60]}" on line {unseen.index[0]}. '
                "These count as none of the known categories."
            )
        return index[:, None] == np.arange(self.width)


Feature = Numeric | Categorical
_KINDS: dict[str, type[Feature]] = {"numeric": Numeric, "categorical": Categorical}


def learn_encoding(training_rows: pd.DataFrame) -> list[Feature]:
    features: list[Feature] = []
    # In order of name, so that the order of a table's columns does not change the model.
    for name in sorted(training_rows.columns, key=lambda name: (name.casefold(), name)):
        cells = training_rows[name]
        if cells.nunique(dropna=False) < 2:
            warn(f'Column "{name}" is the same in every training row, and is left out.')
        elif not isinstance(cells.dtype, pd.CategoricalDtype):
            features.append(Numeric.learn(name, cells.to_numpy()))
        elif (count := cells.nunique()) > min(MAX_CATEGORIES, max(len(cells) / 2, 10)):
            warn(
                f'Column "{name}" has {count:,} different texts, such as "{max(cells)[:60]}". That '
                "is too many for categories, so it is left out. To use it, make it plain numbers."
            )
        else:
            levels = sorted(cells.unique(), key=lambda level: (level.casefold(), level))
            if len({level.casefold() for level in levels}) < len(levels):
                warn(f'Column "{name}" has categories that differ only in letter case.')
            features.append(Categorical(name, levels))
    if not features:
        raise InputError("The table has no feature to learn from, besides duration and event.")
    return features


def encode(features: list[Feature], rows: pd.DataFrame) -> np.ndarray:
    width = sum(feature.width for feature in features)
    if width * len(rows) > MAX_MATRIX_CELLS:
        raise InputError(
            f"{len(rows):,} rows of {width:,} encoded features are over the limit of "
            f"{MAX_MATRIX_CELLS:,} values. Use fewer rows, or fewer categories."
        )
    return np.hstack([feature.encode(rows[feature.name]) for feature in features], dtype=np.float32)


def to_json(features: list[Feature]) -> list[dict[str, Any]]:
    kind_of = {cls: kind for kind, cls in _KINDS.items()}
    return [{"kind": kind_of[type(feature)], **dataclasses.asdict(feature)} for feature in features]


def from_json(saved: list[dict[str, Any]]) -> list[Feature]:
    return [
        _KINDS[entry["kind"]](**{key: value for key, value in entry.items() if key != "kind"})
        for entry in saved
    ]
