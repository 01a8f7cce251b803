"""Predicted curves of many rows, kept at the ends of the time bins and read at any time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError


@dataclass(frozen=True)
class Curves:
    """Predicted cumulative incidence curves, for many rows and one or more causes.

    Curves are linear between edges, and level before the first and after the last. `curves[rows]`
    selects rows by a slice or an array, and `len(curves)` counts them.

    Attributes:
        edges: The edges of the time bins. A second edge at 0 holds the events at time 0.
        cumulative: `cumulative[k, c, i]` is row i's probability of cause c + 1 by `edges[k]`.
    """

    edges: np.ndarray
    cumulative: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> Curves:
        return Curves(self.edges, self.cumulative[:, :, rows])

    def __len__(self) -> int:
        return self.cumulative.shape[2]

    @property
    def num_causes(self) -> int:
        """The number of competing causes."""
        return self.cumulative.shape[1]

    def incidence(self, times: ArrayLike) -> np.ndarray:
        """Return the probability of each cause by each time, as (rows, causes, times)."""
        at = np.maximum(as_times(times), self.edges[0])
        later = np.searchsorted(self.edges, at, side="right")
        before, after = later - 1, np.minimum(later, len(self.edges) - 1)
        width = self.edges[after] - self.edges[before]
        share = np.divide(at - self.edges[before], width, out=np.zeros_like(at), where=width > 0)
        start = self.cumulative[before]
        return (start + share[:, None, None] * (self.cumulative[after] - start)).T

    def survival(self, times: ArrayLike) -> np.ndarray:
        """Return the probability of no event of any cause by each time, as (rows, times)."""
        return np.maximum(1 - self.incidence(times).sum(axis=1), 0)

    def of_cause(self, cause: int | None) -> Curves:
        """Return the curves of one cause, counted from 1, or with None of all causes together."""
        own = self.cumulative.sum(axis=1) if cause is None else self.cumulative[:, cause - 1]
        return Curves(self.edges, own[:, None])

    def median(self) -> np.ndarray:
        """Return each row's median survival time; infinity if survival never falls to a half."""
        lost = self.cumulative.sum(axis=1)
        reached = np.flatnonzero(lost[-1] >= 0.5)
        after = np.argmax(lost[:, reached] >= 0.5, axis=0)
        low, high = lost[after - 1, reached], lost[after, reached]
        start, width = self.edges[after - 1], np.diff(self.edges)[after - 1]
        medians = np.full(lost.shape[1], np.inf)
        medians[reached] = start + width * (0.5 - low) / (high - low)
        return medians

    def risk(self) -> np.ndarray:
        """Return each row's incidence of any cause, averaged over time.

        This is the share of the follow-up time that the row is expected to lose.
        """
        lost = self.cumulative.sum(axis=1)
        if not self.edges[-1]:
            return lost[-1]
        return (np.diff(self.edges)[:, None] * (lost[1:] + lost[:-1])).sum(axis=0) / (
            2 * np.ptp(self.edges)
        )

    def steps(self, per_bin: int = 10) -> np.ndarray:
        """Return times that cut each bin into `per_bin` equal steps, as pycox does for scoring."""
        edges = np.unique(self.edges)
        return np.union1d(np.linspace(edges[:-1], edges[1:], per_bin, endpoint=False), edges)


def as_time(time: ArrayLike) -> float:
    at = as_times(time)
    if at.size != 1:
        raise InputError(f"time is {time!r}. Pass one time.")
    return at.item()


def as_times(times: ArrayLike) -> np.ndarray:
    try:
        at = np.atleast_1d(getattr(times, "to_timedelta64", lambda: times)())
        # Time differences become days, as durations do.
        at = at / np.timedelta64(1, "D") if at.dtype.kind == "m" else at.astype(np.float64)
        if at.ndim == 1 and (at >= 0).all() and np.asarray(times).dtype.kind != "M":
            return at
    except (TypeError, ValueError):
        pass
    raise InputError(f"times must be a flat list of numbers, each 0 or more; got {times!r}.")
