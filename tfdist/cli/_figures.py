"""The pictures of a survival run's report."""

from __future__ import annotations

import base64
import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tfdist import survival
from tfdist.errors import InputError
from tfdist.survival import _explanation, _plots
from tfdist.survival._fitted import Fitted
from tfdist.survival._horizon_scores import horizon_of
from tfdist.survival._observed import observed_incidence
from tfdist.survival._outcomes import Outcomes
from tfdist.survival._scores import calibration_of
from tfdist.tables.cohort import Cohort

_THIRDS = ("lowest third", "middle third", "highest third")
_COLUMNS_EXPLAINED = 4


def overview(fitted: Fitted, test: Cohort, curves: survival.Curves) -> Iterator[str]:
    causes = dict(enumerate(fitted.coding.causes, start=1))
    times, predicted, observed, labels = _by_risk(test, curves, None)
    yield _figure(
        partial(survival.plot_survival, times, 1 - predicted, labels, observed=1 - observed),
        "Survival of the test rows, in thirds by predicted risk. Solid: their mean prediction. "
        "Dashed: Kaplan-Meier.",
    )
    for number, cause in causes.items() if len(causes) > 1 else ():
        times, predicted, observed, labels = _by_risk(test, curves, number)
        yield _figure(
            partial(
                survival.plot_incidence, times, predicted, labels, cause=cause, observed=observed
            ),
            f'Incidence of cause "{cause}", in thirds by its predicted risk. Solid: their mean '
            "prediction. Dashed: Aalen-Johansen.",
        )
    judged = Outcomes.of(test), curves
    calibrations = {cause: calibration_of(*judged, number) for number, cause in causes.items()}
    yield _figure(
        partial(survival.plot_calibration, calibrations),
        "Calibration at the median test duration. A point is a group of rows with like "
        "predictions; on the dotted line, they came true.",
    )
    yield _figure(
        partial(survival.plot_history, fitted.history), "The networks' mean loss in each epoch."
    )


def at_horizons(test: Cohort, curves: survival.Curves, times: Sequence[float]) -> Iterator[str]:
    causes = list(enumerate(test.coding.causes, start=1))
    for time, (number, cause) in itertools.product(times, causes):
        horizon = horizon_of(test, curves, number, time)
        of = f' of cause "{cause}"' if len(causes) > 1 else ""
        title = f"the probability{of} by time {time:g}"
        try:
            curve = horizon.calibration_curve(test.subjects)
        except InputError as error:
            reason = str(error).partition(". ")[0].rstrip(".")
            yield f'<p class="note">{escape(f"No calibration curve for {title}. {reason}.")}</p>'
        else:
            yield _figure(
                partial(survival.plot_calibration_curve, curve),
                f"Calibration of {title}, with a 95% band. On the dotted line, it came true.",
            )
        yield _figure(
            partial(survival.plot_decision_curve, horizon.decision_curve()),
            f"Decision curve for {title}. The model helps at the thresholds where it lies above "
            "both treating all and treating none.",
        )


def explanations(
    fitted: Fitted, rows: Cohort, importance: pd.DataFrame, time: float
) -> Iterator[str]:
    yield _figure(
        partial(_plots.plot_importance, importance),
        "How much the integrated Brier score rises when a column is shuffled, with the standard "
        "deviation over shuffles. Columns that stand in for one another each seem to matter less.",
    )
    for column in importance.index.unique("column")[:_COLUMNS_EXPLAINED]:
        dependence = _explanation.partial_dependence(fitted, rows.features, column, time)
        yield _figure(
            partial(_plots.plot_dependence, dependence, time),
            f'Partial dependence: the mean prediction if every row had this "{column}". It '
            "describes the model, and not what changing that would do to a subject.",
        )


def _by_risk(
    test: Cohort, curves: survival.Curves, cause: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Split the rows in thirds by risk; return times, predicted and observed curves, labels."""
    own, times = curves.of_cause(cause), curves.steps(4)
    thirds = zip(_THIRDS, np.array_split(np.argsort(own.risk()), 3), strict=True)
    groups = {label: rows for label, rows in thirds if rows.size}
    predicted, observed = [], []
    for rows in groups.values():
        mean = survival.Curves(own.edges, own[rows].cumulative.mean(axis=2, keepdims=True))
        predicted.append(mean.incidence(times)[0, 0])
        seen = observed_incidence(Outcomes.of(test[rows]), times, cause)
        observed.append(np.where(times <= test.durations[rows].max(), seen, np.nan))
    return times, np.array(predicted), np.array(observed), list(groups)


def _figure(draw: Callable[..., Any], caption: str) -> str:
    """Draw a plot and return it as an HTML figure.

    The SVG is embedded as an image, so no script in it can run. Its text stays text, and gets the
    browser's fonts.
    """
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "tfdist", "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, picture = Figure((5.6, 3.8), layout="constrained"), io.BytesIO()
        draw(ax=figure.subplots())
        figure.savefig(picture, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>\n'
