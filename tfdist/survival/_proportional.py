"""Proportional hazards on a time grid, with a ridge penalty that the data itself chooses.

Cox libraries leave the penalty to their user, and give no baseline for `TimeGrid`'s bins.
"""

from __future__ import annotations

import numpy as np

_MOST_STEPS = 20
_LEAST_PENALTY, _FIRST_PENALTY, _GREATEST_PENALTY = 1.0, 10.0, 300.0


def fit_hazards(
    x: np.ndarray,
    targets: np.ndarray,
    num_causes: int,
    num_bins: int,
    weights: np.ndarray | float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a ridge-penalised proportional hazards model for each cause.

    Return the coefficients, (causes, features), and the baseline log hazards, (causes, bins).
    """
    x, (position, event, *entry) = x.astype(np.float64), targets.astype(np.float64).T
    own_bin = np.maximum(np.ceil(position), 0).astype(int)
    # The share of each bin for which a row was at risk. An event is taken to lie in the middle.
    first = entry[0] if entry else np.full(len(x), -1.0)
    last = np.where(event > 0, (np.maximum(first, own_bin - 1) + own_bin) / 2, position)
    until_last, until_first = (
        np.clip(at[:, None] + 1 - np.arange(num_bins), 0, 1) for at in (last, first)
    )
    exposure = (until_last - until_first) * np.reshape(weights, (-1, 1))
    coefficients, baselines = [], []
    for cause in range(1, num_causes + 1):
        hits = (event == cause) * weights
        counts = np.bincount(own_bin, hits, num_bins)
        coefficients.append(_ridge(x, hits, counts, exposure))
        risk = np.exp(x @ coefficients[-1])
        # One pseudo-row, with half an event, keeps the hazard of an empty bin finite.
        at_risk = risk @ exposure + np.exp(np.log(risk).mean())
        baselines.append(np.log((counts + 0.5 / num_causes) / at_risk))
    return np.array(coefficients), np.array(baselines)


def _ridge(x: np.ndarray, hit: np.ndarray, counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Maximise Breslow's partial likelihood by Newton's method, with MacKay's penalty update."""
    beta, penalty = np.zeros(x.shape[1]), _FIRST_PENALTY
    for number in range(_MOST_STEPS):
        at_risk = exposure * np.exp(x @ beta)[:, None]
        at_risk /= at_risk.sum(axis=0) + 1e-12
        expected, means = at_risk @ counts, at_risk.T @ x
        information = (x.T * expected) @ x - (means.T * counts) @ means
        covariance = np.linalg.inv(information + penalty * np.eye(len(beta)))
        step = covariance @ (x.T @ (hit - expected) - penalty * beta)
        change = np.abs(x @ step).max(initial=0)
        beta += step / max(1, change / 2)
        if number > 2 and change < 1e-3:
            break
        if number > 1:
            determined = len(beta) - penalty * np.trace(covariance)
            penalty = np.clip(determined / (beta @ beta + 1e-12), _LEAST_PENALTY, _GREATEST_PENALTY)
    return beta
