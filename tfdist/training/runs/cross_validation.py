"""Training a model on each fold, and scoring it on the rows that it has not seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from tfdist.cluster.joining import join
from tfdist.data.arrays import read_arrays
from tfdist.data.batch import Batch
from tfdist.data.convert import take_rows
from tfdist.data.folds import Fold, folds_for, group_numbers
from tfdist.data.sources import is_stream
from tfdist.errors import InputError
from tfdist.training.arguments import check_counts, check_validation
from tfdist.training.callbacks import flatten_callbacks
from tfdist.training.runs.result import CrossValidation
from tfdist.training.runs.run import runs_from
from tfdist.training.runs.scheduler import run_all

# The share of a fold's training rows held out for callbacks that monitor a validation score.
_USUAL_VALIDATION_SPLIT = 0.15


class Functions(NamedTuple):
    """`tfdist.fit`, `evaluate` and `predict`, passed in because they are in a higher layer."""

    fit: Callable[..., Any]
    evaluate: Callable[..., Any]
    predict: Callable[..., Any]


@dataclass(frozen=True)
class _FoldTrainer:
    functions: Functions
    table: Batch
    folds: Sequence[Fold]
    groups: np.ndarray
    seed: int

    def train_and_score(
        self, index: int, model: keras.Model, validation_split: float = 0.0, **arguments: Any
    ) -> tuple[keras.callbacks.History, Any]:
        train, held = self.folds[index]
        if arguments.get("validation_data") is None:
            watches = any(map(_watches_validation, flatten_callbacks(arguments.get("callbacks"))))
            if share := validation_split or watches * _USUAL_VALIDATION_SPLIT:
                train, validation = self._split(train, share)
                arguments["validation_data"] = keras.utils.pack_x_y_sample_weight(
                    *self._take(validation)
                )
        x, y, weights = self._take(train)
        history = self.functions.fit(model, x, y, sample_weight=weights, **arguments)
        x, y, weights = self._take(held)
        sizes = {
            "batch_size": arguments.get("validation_batch_size") or arguments.get("batch_size"),
            "micro_batch_size": arguments.get("micro_batch_size", "auto"),
            "verbose": 0,
        }
        scores = self.functions.evaluate(
            model, x, y, sample_weight=weights, return_dict=True, **sizes
        )
        return history, (scores, self.functions.predict(model, x, **sizes))

    def _take(self, rows: np.ndarray) -> Batch:
        return self.table.map(lambda array: take_rows(array, rows))

    def _split(self, rows: np.ndarray, share: float) -> Fold:
        groups = np.random.default_rng(self.seed).permutation(np.unique(self.groups[rows]))
        if len(groups) < 2:
            raise InputError("A fold trains on one row or group, so none can validate. Pass more.")
        count = np.clip(round(share * len(groups)), 1, len(groups) - 1)
        validates = np.isin(self.groups[rows], groups[:count])
        return rows[~validates], rows[validates]


def cross_validate(
    functions: Functions,
    build: Callable[[], keras.Model],
    data: Batch,
    cv: Any,
    groups: Any,
    callbacks: Callable[[], Any] | None,
    verbose: int | str,
    max_parallel: int | None,
    arguments: Mapping[str, Any],
) -> CrossValidation:
    _check(build, data, callbacks)
    check_counts(0, seed=arguments.get("seed"))
    check_validation(arguments.get("validation_split"), 1)
    table, seed = read_arrays(data, ""), int(arguments.get("seed") or 0)
    team = join(keras.backend.backend()).team
    with team.call():  # an unseeded splitter would cut different folds on each rank
        folds = team.from_chief("cutting folds", folds_for(cv, table.rows, data.y, groups, seed))
    trainer = _FoldTrainer(functions, table, folds, group_numbers(groups, table.rows), seed)
    given = [{"model": build(), "callbacks": callbacks and callbacks()} for _ in folds]
    runs = runs_from(given, arguments, trainer.train_and_score)
    outcomes = run_all(runs, verbose, max_parallel)
    scores, predictions = zip(*(outcome.result for outcome in outcomes), strict=True)
    in_order = partial(_in_order_of_rows, table.rows, [held for _, held in folds])
    return CrossValidation(
        models=[run.model for run in runs],
        histories=[outcome.history for outcome in outcomes],
        scores=list(scores),
        predictions=keras.tree.map_structure(in_order, *predictions),
        folds=list(folds),
    )


def _check(build: Any, data: Batch, callbacks: Any) -> None:
    if isinstance(build, keras.Layer) or not callable(build):
        raise InputError(
            f"build is a {type(build).__name__}. Pass a function that returns a new compiled "
            "model, since each fold needs its own."
        )
    if callbacks is not None and not callable(callbacks):
        raise InputError(
            "callbacks must be a function that returns a new list, since each fold needs its own: "
            "`callbacks=lambda: [keras.callbacks.EarlyStopping()]`."
        )
    if is_stream(data.x):
        raise InputError(
            f"cross_validate needs arrays, but x is a {type(data.x).__name__}. Make a dataset for "
            "each fold, and pass those to `tfdist.fit_many`."
        )


def _watches_validation(callback: keras.callbacks.Callback) -> bool:
    return str(getattr(callback, "monitor", "")).startswith("val_")


def _in_order_of_rows(rows: int, held: Sequence[np.ndarray], *parts: Any) -> Any:
    """Return predictions in row order: the mean over folds, or NaN for a row never held out."""
    if parts[0] is None:
        return None
    places, values = np.concatenate(held), np.concatenate(parts)
    counts = np.bincount(places, minlength=rows)
    if (counts == 1).all():
        return values[np.argsort(places)]
    sums = np.zeros((rows, *values.shape[1:]), np.result_type(values.dtype, np.float32))
    np.add.at(sums, places, values)
    counts = np.where(counts, counts, np.nan).astype(sums.dtype)
    return sums / counts.reshape(-1, *[1] * (sums.ndim - 1))
