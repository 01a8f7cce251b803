"""A run's scores and pictures, as one page that needs no other file."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfdist import Plan, run_folder, survival
from tfdist.cli import _figures
from tfdist.cli._config import SurvivalConfig
from tfdist.errors import InputError
from tfdist.survival._explanation import permutation_importance
from tfdist.survival._fitted import Fitted
from tfdist.survival._horizon_scores import ALL_ROWS
from tfdist.tables.cohort import Cohort

# Limits on the explanation, which predicts its rows again for every column and shuffle.
_EXPLAINED_ROWS, _EXPLAINED_COLUMNS, _SHUFFLES = 1000, 100, 3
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
_FOLDS = (
    " Every row is a test row of the one model that did not see it, and the saved model is fitted "
    "on all rows. A concordance is the mean over the folds. Brackets hold 95% intervals; one for a "
    "difference that includes 0 does not tell the two models apart."
)
_AT_HORIZONS = {
    "auc": "AUC",
    "brier": "Brier score",
    "observed_over_expected": "Observed / expected",
    "calibration_slope": "Calibration slope",
}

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
.wide { overflow-x: auto; margin-bottom: 1rem }
figure { margin: 0 } img { width: 100% }
"""


class ReportData(NamedTuple):
    """What a report shows: scored rows with their curves, and a model with rows it has not seen."""

    rows: Cohort
    curves: survival.Curves
    model: Fitted
    unseen: Cohort


def render(
    config: SurvivalConfig,
    fitted: Fitted,
    judged: ReportData,
    metrics: dict[str, Any],
    plan: Plan | None,
    cautions: list[str],
) -> str:
    test, curves = judged.rows, judged.curves
    title = escape(f"DeepHit on {Path(config.data.path).name}")
    items = "".join(f"<li>{escape(caution)}</li>" for caution in dict.fromkeys(cautions))
    facts = {
        "Rows": ", ".join(f"{count:,} {part}" for part, count in metrics["rows"].items()),
        "Events": str(fitted.coding),
        "Features": ", ".join(feature.name for feature in fitted.features),
        "Model": f"{config.model.members} networks on {fitted.grid.num_bins} time bins, with a "
        f"share of {float(fitted.model.linear_share.numpy()):.0%} for proportional hazards",
        "Training": f"{metrics['epochs']} epochs from seed {config.seed}. {metrics['plan']}",
        **({"Time": f"{plan.spent}. {plan.advice or ''}".strip()} if plan else {}),
    }
    run = "".join(
        f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in facts.items()
    )
    intervals = " Brackets hold 95% bootstrap intervals." if config.bootstrap else ""
    heading, difference = f"{len(test):,} test rows", ""
    if config.folds:
        heading, intervals = f"{len(test):,} rows, by {config.folds}-fold cross-validation", _FOLDS
        difference = "<th>Difference</th>" * bool(metrics["difference"])
    competing = _COMPETING if len(metrics["causes"]) > 1 else ""
    return f"""{run_folder.REPORT_BEGINS}
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head>
<body><h1>{title}</h1>
{f'<ul class="warnings">{items}</ul>' if items else ""}
<h2>Scores on {heading}</h2>
<table><tr><th>Score</th><th>Cause</th><th>DeepHit</th><th>Cox</th>{difference}</tr>
{"".join(_score_rows(metrics))}</table>
<p class="note">The better of each pair is bold. A concordance is 0.5 by chance and 1 at best; the
other scores are errors, and 0 at best.{competing}{intervals}
Cox regression saw the same training rows and inputs.
The test rows hold {np.count_nonzero(test.events):,} events; with few, small differences
mean little.</p>
<h2>Pictures</h2><div class="figures">{"".join(_figures.overview(fitted, test, curves))}</div>
{_horizons(config, test, curves, metrics) if config.times else ""}
<h2>What the predictions rest on</h2>{_explanation(config, judged.model, judged.unseen)}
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
                text += _brackets(_pick(scores and scores.get("intervals"), name, index))
                cells.append(f"<td>{text}</td>")
            if difference := metrics.get("difference"):
                value = _pick(difference, name, index)
                text = "undefined" if value is None else f"{value:+.3f}"
                cells.append(
                    f"<td>{text}{_brackets(_pick(difference['intervals'], name, index))}</td>"
                )
            yield f"<tr><td>{title}</td><td>{escape(str(cause))}</td>{''.join(cells)}</tr>\n"


def _horizons(
    config: SurvivalConfig, test: Cohort, curves: survival.Curves, metrics: dict[str, Any]
) -> str:
    columns = {"DeepHit": metrics, "Cox": metrics["cox"], "Difference": metrics.get("difference")}
    models = {name: scores for name, scores in columns.items() if scores}
    whole: list[str] = []
    by_subgroup: list[str] = []
    for entries in zip(*(scores["horizons"] for scores in models.values()), strict=True):
        for model, entry in zip(models, entries, strict=True):
            labels = [f"{entry['time']:g}", entry["cause"], entry["rows"], entry["cases"], model]
            is_whole = entry["subgroup"] == ALL_ROWS
            labels = labels if is_whole else [entry["subgroup"], *labels]
            cells = [escape(str(label)) for label in labels]
            for name in _AT_HORIZONS:
                value = "undefined" if entry[name] is None else f"{entry[name]:.3f}"
                cells.append(value + _brackets(entry.get("intervals", {}).get(name)))
            (whole if is_whole else by_subgroup).append("</td><td>".join(cells))

    def table(rows: list[str], *first: str) -> str:
        titles = *first, "Time", "Cause", "Rows", "Cases", "Model", *_AT_HORIZONS.values()
        head = "".join(f"<th>{escape(title)}</th>" for title in titles)
        body = "".join(f"<tr><td>{row}</td></tr>\n" for row in rows)
        return f'<div class="wide"><table><tr>{head}</tr>\n{body}</table></div>'

    column = config.data.subgroups
    return f"""<h2>At the chosen times</h2>{table(whole)}
<p class="note">An AUC is 0.5 by chance and 1 at best, and a Brier score 0 at best. The other two
should be 1: observed over expected is higher if the predictions are too low, and the slope is lower
if they are too extreme.</p>
<div class="figures">{"".join(_figures.at_horizons(test, curves, sorted(set(config.times))))}</div>
{f"<h2>By {escape(column)}</h2>{table(by_subgroup, column)}" if column else ""}"""


def _explanation(config: SurvivalConfig, fitted: Fitted, test: Cohort) -> str:
    if len(fitted.features) > _EXPLAINED_COLUMNS:
        return (
            f'<p class="note">This is left out above {_EXPLAINED_COLUMNS} features. In Python, use '
            "DeepHitEstimator.load and its permutation_importance.</p>"
        )
    # Sample at even steps in order of outcome, to keep the events in proportion.
    step = -(-len(test) // _EXPLAINED_ROWS)
    rows = test[np.lexsort((test.durations, -test.events))[::step]]
    time = max(config.times, default=float(np.median(test.durations)))
    with warnings.catch_warnings(action="ignore"):  # scoring the test rows has already warned
        try:
            importance = permutation_importance(fitted, rows, _SHUFFLES, config.seed)
            pictures = "".join(_figures.explanations(fitted, rows, importance, time))
        except InputError as error:
            return f'<p class="note">The test rows cannot show this. {escape(str(error))}</p>'
    return f'<p class="note">On {len(rows):,} test rows.</p><div class="figures">{pictures}</div>'


def _brackets(interval: list[float] | None) -> str:
    return f" <small>({interval[0]:.3f} to {interval[1]:.3f})</small>" if interval else ""


def _pick(scores: dict[str, Any] | None, name: str, index: int | None) -> Any:
    return scores and (scores[name] if index is None else scores[name][index])
