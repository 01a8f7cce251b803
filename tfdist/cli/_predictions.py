"""The table of predictions for a table of new subjects."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

import tfdist
from tfdist import run_folder
from tfdist.errors import warn
from tfdist.tables import encoding
from tfdist.tables.cohort import read_features
from tfdist.tables.files import read_table
from tfdist.tables.missing import check_codes
from tfdist.tables.table import Table

# Matches where a spreadsheet would begin a formula. Some also split a line at each semicolon.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])')


def predictions(
    folder: Path,
    manifest: dict[str, Any],
    data: Path,
    times: list[float] | None,
    given: flags.FlagValues,
) -> pd.DataFrame:
    """Return a table of predicted curves, with a row for each row of the file `data`."""
    try:
        columns = encoding.numeric_by_column(encoding.from_json(manifest["features"]))
        trained_id = manifest.get("columns", {}).get("id")
        usual_decimal = manifest.get("spelling", {}).get("usual_decimal")
        na = [*manifest.get("na", ()), *(given.na or ())]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise run_folder.damaged(folder / run_folder.MANIFEST) from None
    table = read_table(data, list(columns), given.sheet)
    id_column = _id_column(table, given.id, trained_id)
    check_codes(table, given.na or ())
    rows = read_features(table, columns, given.decimal, usual_decimal, na)

    tfdist.setup()
    from tfdist.survival._fitted import Fitted

    fitted = Fitted.load(folder, manifest)
    if times is None:
        times = sorted({float(f"{end:.6g}") for end in fitted.grid.ends})
    fitted.warn_if_off_scale(times[-1])
    curves, causes = fitted.curves(rows, "auto"), fitted.coding.causes
    by_name = {"survival": curves.survival(times)}
    if len(causes) > 1:
        by_cause = zip(causes, curves.incidence(times).swapaxes(0, 1), strict=True)
        by_name |= {f"incidence_{cause}": curve for cause, curve in by_cause}
    labels = [np.format_float_positional(time, trim="-") for time in times]
    names = [f"{name}_at_{label}" for name in by_name for label in labels]
    frame = pd.DataFrame(np.hstack(list(by_name.values())), columns=names)
    if given.summary:
        frame.insert(0, "risk", curves.risk())
        frame.insert(0, "median_time", pd.Series(curves.median()).replace(np.inf, np.nan))
    frame.insert(0, "row", np.arange(1, len(frame) + 1))
    if id_column is not None:
        name = f"id_{id_column}" if id_column in frame else id_column
        frame.insert(
            1, name, pd.Series(list(map(_stays_text, table.verbatim(id_column))), dtype=object)
        )
    return frame.rename(columns=_stays_text)


def _id_column(table: Table, asked: str | None, trained: str | None) -> str | None:
    if asked:
        return table.find(asked, "Check --id.")
    found = None if trained is None else table.spelling(trained)
    if trained is not None and found is None:
        warn(f'{table.source} has no column "{trained}", so only "row" identifies a prediction.')
    return found


def _stays_text(cell: str) -> str:
    return cell if re.fullmatch(r"-[0-9]+", cell) else _FORMULA.sub(r"\1'", cell)
