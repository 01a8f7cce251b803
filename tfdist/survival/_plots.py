"""Matplotlib plots. Each draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tfdist.errors import InputError
from tfdist.survival._calibration import Calibration
from tfdist.survival._horizon import CalibrationCurve, DecisionCurve
from tfdist.survival._outcomes import needing_extra

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

MAX_CURVES = 1000
_MAX_LABELS, _MAX_BARS = 12, 15


def plot_survival(
    times: ArrayLike,
    survival: ArrayLike,
    labels: Sequence[object] | None = None,
    *,
    observed: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot survival curves, and return the axes.

    Args:
        times: The times along the horizontal axis.
        survival: The probabilities of no event, as (curves, times). At most 1,000 curves.
        labels: A name for each curve. The legend is shown for up to 12 curves.
        observed: Observed curves of the same shape, drawn as dashed steps.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.
    """
    ax = _draw_curves(times, survival, labels, observed, ax)
    ax.set(ylabel="Probability of no event", ylim=(0, 1.02))
    return ax


def plot_incidence(
    times: ArrayLike,
    incidence: ArrayLike,
    labels: Sequence[object] | None = None,
    *,
    cause: object = None,
    observed: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot cumulative incidence curves of one cause, and return the axes.

    Args:
        times: The times along the horizontal axis.
        incidence: The probabilities of the cause, as (curves, times). At most 1,000 curves.
        labels: A name for each curve. The legend is shown for up to 12 curves.
        cause: The cause's name or number, for the axis label.
        observed: Observed curves of the same shape, drawn as dashed steps.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.
    """
    ax = _draw_curves(times, incidence, labels, observed, ax)
    ax.set_ylim(bottom=0)
    of = "" if cause is None else f" of {_cause_name(cause)}"
    ax.set_ylabel(f"Cumulative incidence{of}", parse_math=False)
    return ax


def plot_calibration(
    calibrations: Calibration | Mapping[Any, Calibration], *, ax: Axes | None = None
) -> Axes:
    """Plot observed against predicted probabilities, and return the axes.

    Args:
        calibrations: A result of `calibration`, or a dict of them by cause.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.
    """
    by_cause = {1: calibrations} if isinstance(calibrations, Calibration) else calibrations
    ax = _axes(ax)
    lines = [ax.plot(each.predicted, each.observed, "o-")[0] for each in by_cause.values()]
    top = 1.05 * max(max(*each.predicted, *each.observed, 0.01) for each in by_cause.values())
    ax.plot([0, top], [0, top], ":", color="grey", zorder=1)
    ax.set(
        xlabel=f"Predicted probability by time {next(iter(by_cause.values())).time:.4g}",
        ylabel="Observed (Aalen-Johansen)" if len(by_cause) > 1 else "Observed probability",
        xlim=(0, top),
        ylim=(0, top),
    )
    if len(by_cause) > 1:
        _legend(ax, lines, list(map(_cause_name, by_cause)))
    return ax


def plot_calibration_curve(curve: CalibrationCurve, *, ax: Axes | None = None) -> Axes:
    """Plot a calibration curve with its 95% band, on `ax` or a new figure. Return the axes."""
    ax = _axes(ax)
    (line,) = ax.plot(curve.predicted, curve.observed)
    ax.fill_between(curve.predicted, curve.low, curve.high, color=line.get_color(), alpha=0.2, lw=0)
    top = min(1.05 * max(curve.predicted.max(), curve.high.max()), 1)
    ax.plot([0, top], [0, top], ":", color="grey", zorder=1)
    ax.set(xlabel=f"Predicted probability by time {curve.time:g}", ylabel="Observed")
    ax.set(xlim=(0, top), ylim=(0, top))
    return ax


def plot_decision_curve(curve: DecisionCurve, *, ax: Axes | None = None) -> Axes:
    """Plot a decision curve beside treating all and none, on `ax` or a new figure.

    Return the axes.
    """
    ax = _axes(ax)
    lines = [
        *ax.plot(curve.thresholds, curve.net_benefit),
        *ax.plot(curve.thresholds, curve.treat_all, "--", color="grey"),
        ax.axhline(0, color="grey", linestyle=":"),
    ]
    top = 1.1 * max(*curve.net_benefit, *curve.treat_all, 0.01)
    ax.set(xlabel=f"Threshold probability by time {curve.time:g}", ylabel="Net benefit")
    ax.set_ylim(-top / 4, top)
    ax.margins(x=0)
    _legend(ax, lines, ["treat by the model", "treat all", "treat none"])
    return ax


def plot_importance(importance: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the columns that matter most in a result of `permutation_importance`."""
    top = importance.xs("integrated_brier", level="score").iloc[:_MAX_BARS]
    ax, places = _axes(ax), -np.arange(len(top))
    ax.barh(places, top["importance"], xerr=top["std"].fillna(0))
    ax.set_yticks(places, [name[:30] for name, _ in top.index], parse_math=False)
    ax.set_xlabel("Rise in the integrated Brier score")
    return ax


def plot_dependence(dependence: pd.DataFrame, time: float, *, ax: Axes | None = None) -> Axes:
    """Plot a result of `partial_dependence`, with a line or a set of points for each cause."""
    ax, values = _axes(ax), dependence.index
    if values.dtype.kind == "f":
        lines = ax.plot(values, dependence.to_numpy(), ".-")
    else:
        lines = ax.plot(dependence.to_numpy(), "o")
        labels = [value[:20] or "(missing)" for value in values]
        slant: dict[str, Any] = {"rotation": 90} if len("".join(labels)) > 40 else {}
        ax.set_xticks(range(len(values)), labels, parse_math=False, **slant)
        ax.margins(x=0.25)
    ax.set_xlabel(str(values.name)[:60], parse_math=False)
    ax.set_ylabel(f"Mean probability by time {time:g}")
    ax.set_ylim(0, 1.1 * max(dependence.to_numpy().max(), 0.001))
    if len(lines) > 1:
        _legend(ax, lines, list(map(_cause_name, dependence.columns)))
    return ax


def plot_history(history: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the training and validation loss, mark the best epoch, and return the axes.

    Args:
        history: A Keras `History`, or its dict of logs.
        ax: The Matplotlib axes to draw on. By default, those of a new figure.
    """
    logs = getattr(history, "history", history)
    names = {"loss": "training", "val_loss": "validation"}
    losses = {label: logs[name] for name, label in names.items() if len(logs.get(name, ()))}
    if not losses:
        raise InputError("The history holds no loss. Pass what fit returned.")
    ax = _axes(ax)
    lines = [ax.plot(np.arange(1, len(each) + 1), each, ".-")[0] for each in losses.values()]
    labels = list(losses)
    scores = logs.get("val_concordance") or -np.array(losses.get("validation", []))
    if np.isfinite(scores).any():
        lines.append(ax.axvline(int(np.nanargmax(scores)) + 1, color="grey", linestyle=":"))
        labels.append("best epoch")
    ax.set(xlabel="Epoch", ylabel="Loss")
    ax.locator_params("x", integer=True)
    _legend(ax, lines, labels)
    return ax


def _draw_curves(
    times: ArrayLike,
    values: ArrayLike,
    labels: Sequence[object] | None,
    observed: ArrayLike | None,
    ax: Axes | None,
) -> Axes:
    at, curves = np.asarray(times), np.atleast_2d(np.asarray(values))
    if curves.shape[1:] != at.shape or len(curves) > MAX_CURVES:
        raise InputError(
            f"The curves have shape {curves.shape}, for {at.size} times. Pass up to "
            f"{MAX_CURVES:,} of them, each with a value for every time."
        )
    ax, few = _axes(ax), len(curves) <= _MAX_LABELS
    lines = ax.plot(at, curves.T, color=None if few else "C0", alpha=1 if few else 0.25)
    if observed is not None:
        for line, steps in zip(lines, np.atleast_2d(np.asarray(observed)), strict=True):
            ax.step(at, steps, "--", where="post", color=line.get_color(), linewidth=1)
    if labels is not None and few:
        _legend(ax, lines, labels)
    ax.set(xlabel="Time")
    ax.margins(x=0)
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        with needing_extra():
            from matplotlib import pyplot
        _, ax = pyplot.subplots(layout="constrained")
    ax.grid(alpha=0.25)
    return ax


def _legend(ax: Axes, lines: Sequence[Any], labels: Sequence[object]) -> None:
    # Labels are set afterwards, so that neither a leading "_" nor a "$" means anything.
    texts = ax.legend(lines, ["-"] * len(lines), frameon=False).get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set(text=str(label)[:40], parse_math=False)


def _cause_name(cause: object) -> str:
    return cause[:30] if isinstance(cause, str) else f"cause {cause}"
