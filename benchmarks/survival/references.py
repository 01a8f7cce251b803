"""Write tests/survival/outside_scores.json: made-up curves, and other libraries' scores of them.

It imports nothing of tfdist. Run it where pycox, scikit-survival and hazardous are installed:
python benchmarks/survival/references.py > tests/survival/outside_scores.json
"""

from __future__ import annotations

import json
from importlib.metadata import version

import numpy as np
import pandas as pd
import scipy.integrate
from hazardous.metrics import brier_score_incidence, concordance_index_incidence
from pycox.evaluation import EvalSurv
from sksurv.nonparametric import cumulative_incidence_competing_risks

scipy.integrate.simps = scipy.integrate.simpson  # the name by which pycox 0.3.0 calls it

ROWS, EDGES, CAUSES = 90, np.array([0.0, 4, 30, 200]), (1, 2)


def made_up() -> tuple[pd.DataFrame, np.ndarray]:
    """Outcomes at distinct times, and (edges, causes, rows) incidences whose curves cross."""
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal([-4, -3.5, -4], [0, 1, 1], (ROWS, 3)))
    waits = rng.exponential(1 / rates)
    outcomes = pd.DataFrame({"duration": waits.min(axis=1).round(4), "event": waits.argmin(axis=1)})
    mass = rates.T[1:] * rng.lognormal(size=(len(EDGES) - 1, 2, ROWS))
    cumulative = np.cumsum(mass / (mass.sum(axis=(0, 1)) + 0.1), axis=0).round(4)
    return outcomes, np.concatenate([np.zeros((1, 2, ROWS)), cumulative])


def at(times: np.ndarray, incidence: np.ndarray) -> np.ndarray:
    """(rows, times), from (edges, rows)."""
    return np.array([np.interp(times, EDGES, row) for row in incidence.T])


def pycox_scorer(y: pd.DataFrame, hit: pd.Series, incidence: np.ndarray, times: np.ndarray):
    survival = pd.DataFrame(1 - at(times, incidence).T, times)
    return EvalSurv(survival, y.duration.to_numpy(), hit.to_numpy() * 1, "km")


def wolbers(y: pd.DataFrame, incidence: np.ndarray, cause: int, tau: float, weighted: bool):
    risk = scipy.integrate.trapezoid(incidence, EDGES, axis=0)
    return concordance_index_incidence(
        y,
        np.c_[risk, risk],
        y if weighted else None,
        "km" if weighted else None,
        time_grid=np.array([0, y.duration.max()]),
        taus=tau,
        event_of_interest=cause,
    ).item()


def calibration_error(y: pd.DataFrame, incidence: np.ndarray, cause: int) -> float:
    time = y.duration.median()
    predicted, gaps = at(np.array([time]), incidence)[:, 0], []
    for rows in np.split(np.argsort(predicted), 3):
        third = y.iloc[rows]
        times, observed = cumulative_incidence_competing_risks(third.event, third.duration)
        gaps.append(observed[cause][times <= time][-1] - predicted[rows].mean())
    return np.abs(gaps).mean()


def main() -> None:
    y, cumulative = made_up()
    exact, span = np.sort(y.duration), np.linspace(y.duration.min(), y.duration.max(), 100)
    any_cause = pycox_scorer(y, y.event > 0, cumulative.sum(axis=1), span)
    scores = {"integrated_brier": any_cause.integrated_brier_score(span)}
    tied, horizons = y.assign(duration=y.duration // 5), np.array([5.0, 20])
    for cause in CAUSES:
        own = cumulative[:, cause - 1]
        found = {
            "c_td": pycox_scorer(y, y.event == cause, own, exact).concordance_td(),
            "harrell": wolbers(y, own, cause, y.duration.max(), weighted=False),
            "harrell_tied": wolbers(tied, own, cause, tied.duration.max(), weighted=False),
            "uno": wolbers(y, own, cause, y.duration.quantile(0.95), weighted=True),
            "calibration_error": calibration_error(y, own, cause),
            "brier_at_5_and_20": brier_score_incidence(y, y, at(horizons, own), horizons, cause),
        }
        for name, value in found.items():
            scores.setdefault(name, []).append(np.asarray(value).tolist())
    libraries = {name: version(name) for name in ("pycox", "scikit-survival", "hazardous")}
    inputs = {**y.to_dict("list"), "edges": EDGES.tolist(), "cumulative": cumulative.tolist()}
    entries = {"libraries": libraries, **scores, **inputs}.items()
    print("{\n" + ",\n".join(f'  "{name}": {json.dumps(each)}' for name, each in entries) + "\n}")


if __name__ == "__main__":
    main()
