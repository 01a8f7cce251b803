"""A trained model with all that prediction needs, and its form in a run folder."""

from __future__ import annotations

import dataclasses
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import tfdist
from tfdist import run_folder
from tfdist.errors import InputError, warn
from tfdist.survival._curves import Curves
from tfdist.survival._grid import TimeGrid
from tfdist.tables import encoding
from tfdist.tables.cohort import Roles
from tfdist.tables.events import EventCoding

_BATCH_SIZE = 4096
# Times in years reach about 1/365 of a follow-up in days.
_LIKE_YEARS_FOR_DAYS = 1 / 200


@dataclass(frozen=True)
class Fitted:
    model: keras.Model
    grid: TimeGrid
    features: list[encoding.Feature]
    roles: Roles
    coding: EventCoding
    history: dict[str, list[float]]

    def curves(self, rows: pd.DataFrame, strategy: Any = "single") -> Curves:
        """Predict the rows' curves; by default in this process alone, so one rank can call it."""
        return self.curves_of(encoding.encode(self.features, rows), strategy)

    def curves_of(self, x: np.ndarray, strategy: Any = "single") -> Curves:
        return self.grid.curves(tfdist.predict(self.model, x, _BATCH_SIZE, 0, strategy=strategy))

    @property
    def numeric_by_column(self) -> dict[str, bool]:
        return encoding.numeric_by_column(self.features)

    def cause_number(self, cause: object) -> int:
        """Return the number of a cause, counted from 1. With one cause, None means that one."""
        causes = self.coding.causes
        if cause is None and len(causes) == 1:
            return 1
        if number := self.coding.number(cause):
            return number
        raise InputError(f"cause is {cause!r}. Pass one of: {', '.join(map(repr, causes))}.")

    def warn_if_off_scale(self, latest: float) -> None:
        """Warn if the latest time that was asked for suggests a mistake in the times."""
        end = self.grid.ends[-1]
        if latest > end * (1 + 1e-5):
            warn(f"Training followed nobody beyond time {end:g}; the curves stay level after it.")
        elif 0 < latest < end * _LIKE_YEARS_FOR_DAYS:
            warn(
                f"The times end at {latest:g}, but training followed subjects to {end:g}. Check "
                "that they are in the unit of the durations. Columns of dates give days."
            )

    @property
    def manifest(self) -> dict[str, Any]:
        roles, names = (
            vars(self.roles),
            ("duration", "event", "start", "end", "id", "entry", "weights"),
        )
        return {
            "bin_ends": self.grid.ends,
            "bin_start": self.grid.start,
            "features": encoding.to_json(self.features),
            "columns": {name: None if roles[name] is None else str(roles[name]) for name in names},
            "spelling": {name: roles[name] for name in ("usual_decimal", "usual_date_order")},
            "na": list(self.roles.na),
            "events": dataclasses.asdict(self.coding),
            "history": self.history,
        }

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any]) -> Fitted:
        try:
            model = keras.saving.load_model(folder / run_folder.MODEL, compile=False)
            numbered = {"censored": ["0"], "causes": list(range(1, model.num_causes + 1))}
        except (AttributeError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile):
            raise run_folder.damaged(folder / run_folder.MODEL) from None
        try:
            # Format 1 has only the grid and the features, and format 2 has no missing codes.
            return cls(
                model,
                TimeGrid(tuple(map(float, manifest["bin_ends"])), manifest.get("bin_start", 0.0)),
                encoding.from_json(manifest["features"]),
                Roles(
                    **manifest.get("columns", {}),
                    **manifest.get("spelling", {}),
                    na=manifest.get("na", ()),
                ),
                EventCoding(**manifest.get("events", numbered)),
                manifest.get("history", {}),
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise run_folder.damaged(folder / run_folder.MANIFEST) from None
