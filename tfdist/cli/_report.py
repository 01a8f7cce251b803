"""A run's scores and pictures, as one page that needs no other file."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from tfdist import Plan, run_folder, survival
from tfdist.cli._config import SurvivalConfig
from tfdist.survival._fitted import Fitted
from tfdist.survival._scores import calibration_of
from tfdist.tables.cohort import Cohort

# Each score's title, and whether more of it is better.
_SCORES = {
    "c_td": ("Time-dependent concordance", True),
    "harrell": ("Harrell's concordance", True),
    "uno": ("Uno's concordance", True),
    "integrated_brier": ("Integrated Brier score", False),
    "calibration_error": ("Calibration error", False),
}
_COMPETING = (
    " Harrell's and Uno's concordance allow for competing causes, as Wolbers and others define it. "
    "The time-dependent one is the DeepHit paper's, which counts other causes as censored."
)
_THIRDS = ("lowest third", "middle third", "highest third")

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2530; background: #fff; max-width: 62rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: break-word }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d8dde3; text-align: left;
  vertical-align: top }
small, figcaption, .note { color: #55606c; font-size: .88rem }
.warnings { background: #fff6df; border-left: 4px solid #d99a00; padding: .6rem 1rem .6rem 2rem }
.figures { display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
figure { margin: 0 } img { width: 100% }
"""


def render(
    config: SurvivalConfig,
    fitted: Fitted,
    test: Cohort,
    curves: survival.Curves,
    metrics: dict[str, Any],
    plan: Plan,
    cautions: list[str],
) -> str:
    title = escape(f"DeepHit on {Path(config.data.path).name}")
    items = "".join(f"<li>{escape(caution)}</li>" for caution in dict.fromkeys(cautions))
    facts = {
        "Rows": ", ".join(f"{count:,} {part}" for part, count in metrics["rows"].items()),
        "Events": str(fitted.coding),
        "Features": ", ".join(feature.name for feature in fitted.features),
        "Model": f"{config.model.members} networks on {fitted.grid.num_bins} time bins, with a "
        f"share of {float(fitted.model.linear_share.numpy()):.0%} for proportional hazards",
        "Training": f"{metrics['epochs']} epochs from seed {config.seed}. {metrics['plan']}",
        "Time": f"{plan.spent}. {plan.advice or ''}".strip(),
    }
    run = "".join(
        f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in facts.items()
    )
    intervals = " Brackets hold 95% bootstrap intervals." if config.bootstrap else ""
    competing = _COMPETING if len(metrics["causes"]) > 1 else ""
    return f"""{run_folder.REPORT_BEGINS}
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>
{f'<ul class="warnings">{items}</ul>' if items else ""}
<h2>Scores on {len(test):,} test rows</h2>
<table><tr><th>Score</th><th>Cause</th><th>DeepHit</th><th>Cox</th></tr>
{"".join(_score_rows(metrics))}</table>
<p class="note">The better of each pair is bold. A concordance is 0.5 by chance and 1 at best; the
other scores are errors, and 0 at best.{competing}{intervals}
Cox regression saw the same training rows and inputs.
The test rows hold {np.count_nonzero(test.events):,} events; with few, small differences
mean little.</p>
<h2>Pictures</h2><div class="figures">{"".join(_figures(fitted, test, curves))}</div>
<h2>The run</h2><table>{run}</table>
</body></html>
"""


def _score_rows(metrics: dict[str, Any]) -> Iterator[str]:
    for name, (title, more_is_better) in _SCORES.items():
        causes = (
            enumerate(metrics["causes"]) if isinstance(metrics[name], list) else [(None, "any")]
        )
        for index, cause in causes:
            pair = [_pick(scores, name, index) for scores in (metrics, metrics["cox"])]
            rounded = [None if value is None else round(value, 3) for value in pair]
            best = None if None in rounded else (max if more_is_better else min)(rounded)  # type: ignore[type-var]
            cells = []
            for scores, value in zip((metrics, metrics["cox"]), rounded, strict=True):
                text = "undefined" if value is None else f"{value:.3f}"
                text = f"<b>{text}</b>" if best is not None and value == best else text
                if interval := _pick(scores and scores.get("intervals"), name, index):
                    text += f" <small>({interval[0]:.3f} to {interval[1]:.3f})</small>"
                cells.append(f"<td>{text}</td>")
            yield f"<tr><td>{title}</td><td>{escape(str(cause))}</td>{''.join(cells)}</tr>\n"


def _pick(scores: dict[str, Any] | None, name: str, index: int | None) -> Any:
    return scores and (scores[name] if index is None else scores[name][index])


def _figures(fitted: Fitted, test: Cohort, curves: survival.Curves) -> Iterator[str]:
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
    judged = test.durations, test.events, curves
    calibrations = {cause: calibration_of(*judged, number) for number, cause in causes.items()}
    yield _figure(
        partial(survival.plot_calibration, calibrations),
        "Calibration at the median test duration. A point is a group of rows with like "
        "predictions; on the dotted line, they came true.",
    )
    yield _figure(
        partial(survival.plot_history, fitted.history), "The networks' mean loss in each epoch."
    )


def _by_risk(
    test: Cohort, curves: survival.Curves, cause: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Times, and each third's predicted and observed incidence and its label."""
    own, times = curves.of_cause(cause), curves.steps(4)
    thirds = zip(_THIRDS, np.array_split(np.argsort(own.risk()), 3), strict=True)
    groups = {label: rows for label, rows in thirds if rows.size}
    predicted, observed = [], []
    for rows in groups.values():
        mean = survival.Curves(own.edges, own[rows].cumulative.mean(axis=2, keepdims=True))
        predicted.append(mean.incidence(times)[0, 0])
        seen = survival.aalen_johansen(test.durations[rows], test.events[rows], times, cause)
        observed.append(np.where(times <= test.durations[rows].max(), seen, np.nan))
    return times, np.array(predicted), np.array(observed), list(groups)


def _figure(draw: Callable[..., Any], caption: str) -> str:
    """As an image, in which nothing can run. Text stays text, and gets the browser's fonts."""
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "tfdist", "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, picture = Figure((5.6, 3.8), layout="constrained"), io.BytesIO()
        draw(ax=figure.subplots())
        figure.savefig(picture, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>\n'
