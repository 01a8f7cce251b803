"""Reading scikit-survival's `X` and `y` as a frame with columns of outcomes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tfdist.errors import InputError

# Not y's own names: scikit-survival has tables whose "cens" is True for an event.
DURATION, EVENT, WEIGHT = "time of y", "event of y", "sample_weight"


def as_frame(x: Any) -> Any:
    """Give names to the columns of an array, such as a `Pipeline` hands on."""
    x = x.toarray() if hasattr(x, "toarray") else x
    if not (isinstance(x, np.ndarray) and x.ndim == 2):
        return x
    return pd.DataFrame(x, columns=[f"x{index}" for index in range(x.shape[1])]).infer_objects()


def with_outcomes(x: Any, y: Any, sample_weight: Any = None) -> pd.DataFrame:
    frame, fields = as_frame(x), getattr(getattr(y, "dtype", None), "names", None)
    if isinstance(y, pd.DataFrame) and set(y.columns) == {"event", "duration"}:
        fields = "event", "duration"
    if not isinstance(frame, pd.DataFrame) or len(fields or ()) != 2 or len(y) != len(frame):
        raise InputError(
            "Name the columns of outcomes, as in `fit(frame, duration=..., event=...)`; or pass a "
            "table X and, for each of its rows, an (event, time) record in y, as scikit-survival's "
            "`Surv.from_arrays` makes."
        )
    assert fields is not None
    events, durations = (np.asarray(y[name]) for name in fields)
    if durations.dtype == bool:
        raise InputError("y has its time before its event. Put the event first.")
    columns = {EVENT: events.astype(int) if events.dtype == bool else events, DURATION: durations}
    if sample_weight is not None:
        if np.shape(sample_weight) != (len(frame),):
            raise InputError(f"sample_weight must have one number for each of {len(frame)} rows.")
        columns[WEIGHT] = np.asarray(sample_weight)
    return frame.assign(**columns)
