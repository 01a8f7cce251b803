"""Converting durations to time bins, and a model's outputs back to curves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._curves import Curves
from tfdist.survival._outcomes import Outcomes


@dataclass(frozen=True)
class TimeGrid:
    """The time bins of a DeepHit model, which turn durations into targets and outputs into curves.

    Attributes:
        ends: The increasing ends of the bins. A bin includes its end. A first end of 0 makes a bin
            of no width, which holds the events at time 0.
        start: Where the first bin begins. With delayed entry it is the earliest entry, and the
            curves are those of a subject who is still free of events then.
    """

    ends: tuple[float, ...]
    start: float = 0.0

    def __post_init__(self) -> None:
        ends = np.asarray(self.ends, np.float64)
        usable = ends.ndim == 1 and ends.size and np.isfinite(ends).all()
        if not usable or ends[0] < 0 or (np.diff(ends) <= 0).any():
            raise InputError(f"Bin ends must be finite, increasing and 0 or more; got {self.ends}.")
        if self.start and not 0 < self.start < ends[0]:
            raise InputError(
                f"start is {self.start}. It must be 0 or more, and below the first end."
            )
        object.__setattr__(self, "ends", tuple(ends.tolist()))

    @classmethod
    def from_outcomes(
        cls,
        durations: ArrayLike,
        events: ArrayLike,
        max_bins: int = 48,
        *,
        entry: ArrayLike | None = None,
    ) -> TimeGrid:
        """Return a grid for the training rows, between equal widths and equal counts of events.

        Args:
            durations: Each row's time to its event or to censoring.
            events: 0 for a censored row, else its cause, counted from 1.
            max_bins: The most bins. Tied times can leave fewer, so read `num_bins`.
            entry: For delayed entry, the time at which each row came under observation.
        """
        outcomes = Outcomes.checked(durations, events, entry)
        times, causes, start = outcomes.durations, outcomes.events, float(outcomes.entry.min())
        if max_bins < 1:
            raise InputError(f"max_bins is {max_bins}. It must be 1 or more.")
        if not causes.any():
            raise InputError("Every row is censored. A time grid needs at least one event.")
        # Quantiles alone leave sparse late times in one wide bin, and equal widths crowd the early
        # events into one. So bins are equal in the mean of the two scales.
        event_times, counts = np.unique(times[causes > 0], return_counts=True)
        candidates = np.union1d(event_times, [times.max()])
        share_of_events = np.interp(candidates, event_times, np.cumsum(counts) / counts.sum())
        progress = share_of_events + (candidates - start) / (times.max() - start or 1.0)
        # Interpolated curves start at 1, so events at time 0 need a bin of their own.
        zero = [0.0] if event_times[0] == 0 and max_bins > 1 else []
        steps = np.linspace(0, progress[-1], max_bins - len(zero) + 1)[1:]
        return cls(tuple(np.union1d(zero, candidates[np.searchsorted(progress, steps)])), start)

    @property
    def num_bins(self) -> int:
        """The number of bins."""
        return len(self.ends)

    @property
    def edges(self) -> np.ndarray:
        """The `num_bins + 1` edges of the bins: `start`, then `ends`."""
        return np.array([self.start, *self.ends])

    def targets(
        self, durations: ArrayLike, events: ArrayLike, *, entry: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the (rows, 2) array of [bin, event] that `DeepHitLoss` takes as its targets.

        Bins are fractional: 2 is the end of bin 2, and 1.5 its middle. A row that outlasts the
        grid is censored at the grid's end. With `entry`, a third column has the bin of each entry.
        """
        outcomes = Outcomes.checked(durations, events, entry)
        within_grid = (outcomes.durations <= self.ends[-1]) & (outcomes.durations >= self.start)
        columns = [self._position(outcomes.durations), outcomes.events * within_grid]
        if entry is not None:
            columns.append(np.where(outcomes.entry > 0, self._position(outcomes.entry), -1))
        return np.stack(columns, axis=1).astype(np.float32)

    def curves(self, outputs: ArrayLike) -> Curves:
        """Convert a model's outputs, of shape (rows, causes, bins + 1), to `Curves`."""
        logits = np.asarray(outputs, np.float64)
        if logits.ndim != 3 or logits.shape[2] != self.num_bins + 1:
            raise InputError(
                f"outputs has shape {logits.shape}, but this grid needs (rows, causes, "
                f"{self.num_bins + 1}). Use the grid that the model was trained with."
            )
        mass = np.exp(logits - logits.max(axis=(1, 2), keepdims=True))
        mass /= mass.sum(axis=(1, 2), keepdims=True)
        cumulative = np.zeros(mass.shape[::-1])
        np.cumsum(mass.T[:-1], axis=0, out=cumulative[1:])
        return Curves(self.edges, cumulative)

    def incidence(self, outputs: ArrayLike, times: ArrayLike) -> np.ndarray:
        """Return each cause's probability by each time, as (rows, causes, times), from outputs."""
        return self.curves(outputs).incidence(times)

    def survival(self, outputs: ArrayLike, times: ArrayLike) -> np.ndarray:
        """Return the probability of no event by each time, as (rows, times), from outputs."""
        return self.curves(outputs).survival(times)

    def _position(self, times: np.ndarray) -> np.ndarray:
        knots = np.unique(self.edges)
        return np.interp(times, knots, np.arange(self.num_bins - len(knots), self.num_bins))
