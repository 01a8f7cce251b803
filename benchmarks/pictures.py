"""The manual's figures: the README's table of speeds, and pictures of a survival study."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib
from lifelines.datasets import load_gbsg2
from matplotlib.figure import Figure

from tfdist import survival

ROOT = Path(__file__).parents[1]


def speed() -> Figure:
    table = re.findall(
        r"^\| (.+) \| ([\d.]+) times as fast", (ROOT / "README.md").read_text(), re.M
    )
    figure = Figure((8, 2.6), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh([peer.replace("`", "") for peer, _ in table], [float(n) for _, n in table])
    ax.bar_label(bars, padding=3)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("Times as fast: a small MLP's step, on two CPU cores")
    return figure


def study() -> Figure:
    frame, model = load_gbsg2().rename(columns={"cens": "relapse"}), survival.DeepHitEstimator()
    five_years = model.cross_validate(frame, "time", "relapse", verbose=0).horizon(1825)
    figure = Figure((9, 6.4), layout="constrained")
    axes = figure.subplots(2, 2).ravel()
    model.plot_survival(frame[:4], ax=axes[0])
    survival.plot_calibration_curve(five_years.calibration_curve(), ax=axes[1])
    survival.plot_decision_curve(five_years.decision_curve(), ax=axes[2])
    model.plot_partial_dependence(frame, "pnodes", 1825, ax=axes[3])
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tfdist"}):
        for draw in (speed, study):
            draw().savefig(ROOT / f"docs/pictures/{draw.__name__}.svg", metadata={"Date": None})
