"""Turn feature columns into a matrix, by statistics that are learnt once and saved as JSON."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tfdist.errors import InputError, warn
from tfdist.tables.table import category_key, code_key, first_place

MAX_CATEGORIES = 100
MAX_MATRIX_CELLS = 250_000_000
_SKEWED, _KNOTS = 1.0, 33
_MANY_ROWS = _MANY_LEVELS = 20
_MOST_ROWS_NAMED = 100
# In AA, Aa and aa, letter case tells the alleles apart.
_GENOTYPE = re.compile(r"(?:([a-z])/?\1)*", re.IGNORECASE)


@dataclass(frozen=True)
class Numeric:
    """A numeric feature: standardised, plus a 0/1 missing indicator if training had gaps.

    A skewed one is blended with its rank, so that its crowded end still shows differences:
    `weight` times the standardised number, plus `offsets` interpolated between `knots`.
    `limits` are the least and the greatest training value; run folders before format 3 lack them.
    """

    name: str
    median: float
    mean: float
    scale: float
    clip: float
    mark_missing: bool
    weight: float = 1.0
    knots: Sequence[float] = ()
    offsets: Sequence[float] = ()
    limits: Sequence[float] = ()

    @classmethod
    def learn(cls, name: str, values: np.ndarray) -> Numeric:
        median, missing = float(np.nanmedian(values)), np.isnan(values)
        filled = np.where(missing, median, values)
        with np.errstate(over="ignore"):
            mean, scale = float(filled.mean()), float(filled.std())
        if not np.isfinite(scale):
            raise InputError(f'Column "{name}" holds numbers too large to scale. Correct them.')
        # Clipped at five standard deviations, so that one outlier cannot decide a prediction.
        limits = [float(filled.min()), float(filled.max())]
        plain = cls(name, median, mean, scale or 1.0, 5.0, bool(missing.any()), limits=limits)
        knots = np.unique(np.quantile(filled, np.linspace(0, 1, _KNOTS), method="nearest"))
        if len(knots) <= 2 or abs(np.mean(((filled - mean) / plain.scale) ** 3)) <= _SKEWED:
            return plain
        ordered = np.sort(filled)
        ranks = sum(np.searchsorted(ordered, knots, side) for side in ("left", "right"))
        ranked = np.interp(filled, knots, ranks)
        offsets = (ranks - ranked.mean()) / ranked.std()
        spread = float(np.std(plain._standardised(filled) + np.interp(filled, knots, offsets)))
        return dataclasses.replace(
            plain, weight=1 / spread, knots=knots.tolist(), offsets=(offsets / spread).tolist()
        )

    @property
    def width(self) -> int:
        return 1 + self.mark_missing

    def encode(self, cells: pd.Series) -> np.ndarray:
        filled = cells.fillna(self.median).to_numpy()
        self._warn_out_of_range(cells)
        scaled = self.weight * self._standardised(filled)
        if self.knots:
            scaled += np.interp(filled, self.knots, self.offsets)
        return np.column_stack([scaled, cells.isna()][: self.width])

    def _warn_out_of_range(self, cells: pd.Series) -> None:
        empty = cells[cells.isna()]
        if len(empty) and (not self.mark_missing or len(empty) == len(cells) >= _MANY_ROWS):
            warn(
                f'Column "{self.name}" is empty in {len(empty):,} of {len(cells):,} rows, first on '
                f"{first_place(empty)}, unlike the training rows. Their median stands in."
            )
        if self.limits:
            (low, high), seen = self.limits, "range was {:.6g} to {:.6g}".format(*self.limits)
            # New rows often reach further into a skewed column's long tail.
            above = (high - low) * (2 if self.knots else 0.5)
            far = cells[(cells < low - (high - low) / 2) | (cells > high + above)]
        else:
            seen = f"mean was {self.mean:.4g}"
            far = cells[(cells - self.mean).abs() > self.clip * self.scale]
        if len(far):
            place, named = far.index.name or "row", far.iloc[:_MOST_ROWS_NAMED]
            rows = ", ".join(f"{place} {row} ({value:.6g})" for row, value in named.items())
            more = f" and {len(far) - len(named):,} more" if len(far) > len(named) else ""
            warn(
                f'Column "{self.name}" lies far outside the training rows, whose {seen}, in '
                f"{len(far):,} of {len(cells):,} rows: {rows}{more}. Do not trust their "
                "predictions. Check its unit, and whether that is a code for a missing value."
            )

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self.mean) / self.scale, -self.clip, self.clip)


@dataclass(frozen=True)
class Categorical:
    """A one-hot encoded feature. A missing cell is the level ""; an unseen level is all zeros."""

    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode(self, cells: pd.Series) -> np.ndarray:
        known = np.full(len(cells.cat.categories), -1)
        # Match by ever looser keys, using each only if it still tells the levels apart.
        for key in (str, str.casefold, category_key, code_key):
            numbers = {key(level): number for number, level in enumerate(self.levels)}
            if len(numbers) == len(self.levels):
                found = [numbers.get(key(cell), -1) for cell in cells.cat.categories]
                known = np.where(known < 0, found, known)
        index = known[cells.cat.codes.to_numpy()]
        unseen = cells[index < 0]
        if len(unseen):
            firsts = unseen[~unseen.duplicated().to_numpy()].iloc[:_MANY_LEVELS]
            listed = ", ".join(
                f'"{cell[:60]}" on {first_place(firsts.iloc[number:])}'
                for number, cell in enumerate(firsts)
            )
            warn(
                f'Column "{self.name}" has a value that no training row had in {len(unseen):,} of '
                f"its rows, first {listed}. These count as none of the known categories."
            )
        return index[:, None] == np.arange(self.width)


def in_one_spelling(name: str, cells: pd.Series) -> pd.Series:
    """Replace each category's variant spellings with its commonest one."""
    counts = {cell: count for cell, count in cells.value_counts().items() if count}
    spellings = sorted(counts, key=lambda cell: (counts[cell], cell))
    commonest = {category_key(cell): cell for cell in spellings}
    if len(commonest) == len(spellings):
        return cells
    if all(map(_GENOTYPE.fullmatch, spellings)):
        warn(f'Column "{name}" is read as genotypes, which differ in letter case.')
        return cells
    return cells.astype(object).map(lambda cell: commonest[category_key(cell)]).astype("category")


Feature = Numeric | Categorical
_KINDS: dict[str, type[Feature]] = {"numeric": Numeric, "categorical": Categorical}


def learn_encoding(training_rows: pd.DataFrame) -> list[Feature]:
    features: list[Feature] = []
    # In order of name, so that the order of a table's columns does not change the model.
    for name in sorted(training_rows.columns, key=lambda name: (name.casefold(), name)):
        cells = training_rows[name]
        if cells.dtype == "category":
            cells = in_one_spelling(name, cells)
        if cells.nunique(dropna=False) < 2:
            warn(f'Column "{name}" is the same in every training row, and is left out.')
        elif not isinstance(cells.dtype, pd.CategoricalDtype):
            features.append(Numeric.learn(name, cells.to_numpy()))
        elif (count := cells.nunique()) > min(MAX_CATEGORIES, max(len(cells) / 2, 10)):
            warn(
                f'Column "{name}" has {count:,} different texts, such as "{max(cells)[:60]}". That '
                "is too many for categories, so it is left out, as an identifier should be. To use "
                "it, make it plain numbers."
            )
        else:
            levels = sorted(cells.unique(), key=lambda level: (category_key(level), level))
            if sum(level[:1].isdigit() for level in levels) > _MANY_LEVELS:
                warn(
                    f'Column "{name}" is read as {len(levels)} categories, such as '
                    f'"{levels[1][:60]}". If they are quantities or dates, make them plain numbers.'
                )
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


def places(features: list[Feature]) -> list[slice]:
    """Return the slice of the matrix's columns that each feature fills."""
    ends = np.cumsum([feature.width for feature in features]).tolist()
    return [slice(end - feature.width, end) for feature, end in zip(features, ends, strict=True)]


def numeric_by_column(features: list[Feature]) -> dict[str, bool]:
    return {feature.name: isinstance(feature, Numeric) for feature in features}


def to_json(features: list[Feature]) -> list[dict[str, Any]]:
    kind_of = {cls: kind for kind, cls in _KINDS.items()}
    return [{"kind": kind_of[type(feature)], **dataclasses.asdict(feature)} for feature in features]


def from_json(saved: list[dict[str, Any]]) -> list[Feature]:
    return [
        _KINDS[entry["kind"]](**{key: value for key, value in entry.items() if key != "kind"})
        for entry in saved
    ]
