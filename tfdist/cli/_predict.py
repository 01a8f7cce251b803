"""Write survival curves for new rows, with the model of a run folder."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from absl import flags

import tfdist
from tfdist import run_folder
from tfdist.cli._fit import NA_HELP, define_list
from tfdist.errors import InputError

USAGE = "tfdist predict --run FOLDER --data FILE --out FILE.csv [flags]"


def define_flags(values: flags.FlagValues) -> None:
    for name, text in {
        "run": "A folder that tfdist fit wrote.",
        "data": "A CSV, TSV, Excel or Parquet table with the run's feature columns, in any order.",
        "out": "The CSV file to write or replace.",
        "times": "Times to predict at, such as 12,24,60. Default: the end of each time bin.",
        "decimal": '"." or ",", where the table does not show it.',
        "id": "Column to carry to the predictions. Default: the --id of tfdist fit.",
        "sheet": "The sheet of a workbook, where several would do.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    define_list("na", None, f"{NA_HELP}. Those of tfdist fit apply too.", flag_values=values)
    flags.DEFINE_bool("summary", False, "Add each row's median time and risk.", flag_values=values)


def run(values: flags.FlagValues) -> dict[str, Any]:
    for name in ("run", "data", "out"):
        if not values[name].value:
            raise InputError(f"--{name} is missing. Usage: {USAGE}")
    folder, data, out = (Path(os.path.expanduser(p)) for p in (values.run, values.data, values.out))
    if values.decimal not in (None, ".", ","):
        raise InputError(f'--decimal is "{values.decimal}". It must be "." or ",".')
    times = None if values.times is None else _parse_times(values.times)
    manifest = run_folder.read_manifest(folder)
    if manifest["task"] != "survival":
        raise InputError(
            f"{folder} holds a model of your own, and tfdist predict reads only survival tables. "
            f'In Python, pass keras.saving.load_model("{folder / run_folder.MODEL}") and your '
            "inputs to tfdist.predict."
        )
    _check_destination(out, inputs=[data, *(folder / name for name in run_folder.FILES)])

    from tfdist.cli import _predictions

    predictions = _predictions.predictions(folder, manifest, data, times, values)
    if tfdist.is_chief():
        words = "".join([*predictions.columns, *predictions.select_dtypes(object).to_numpy().flat])
        encoding = "utf-8" if words.isascii() else "utf-8-sig"  # or Excel misreads the letters
        with run_folder.staged(out.parent) as staging:
            predictions.to_csv(
                staging / out.name,
                index=False,
                float_format="%.6f",
                compression=None,
                encoding=encoding,
            )
    return {"rows": len(predictions), "columns": list(predictions.columns), "out": str(out)}


def describe(result: dict[str, Any]) -> str:
    return f"Wrote predictions for {result['rows']:,} rows to {result['out']}"


def _parse_times(text: str) -> list[float]:
    try:
        times = sorted({float(part) for part in text.split(",")})
        if all(0 <= time < math.inf for time in times):
            return times
    except ValueError:
        pass
    raise InputError(f'--times is "{text}". It must list times of 0 or more, such as 6,12.5,60.')


def _check_destination(out: Path, inputs: list[Path]) -> None:
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is not a file. Name one, such as predictions.csv.")
    if out.resolve() in (path.resolve() for path in inputs):
        raise InputError(f"--out {out} would overwrite an input. Name another file.")
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".json", ".tsv"):
        raise InputError(f"--out {out} would hold comma-separated text. End its name in .csv.")
    run_folder.check_writable(out.parent)
