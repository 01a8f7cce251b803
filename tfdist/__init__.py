"""Keras `model.fit` on whatever hardware is there: the same model, faster.

Importing this package loads neither Keras nor a backend, so that `setup` can come first.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from tfdist.api import (
    check,
    cross_validate,
    evaluate,
    fit,
    fit_many,
    is_chief,
    lazy,
    load_weights,
    plan,
    predict,
    rank,
    setup,
    size,
)
from tfdist.errors import Finding, RunsFailed, TfdistError, TfdistWarning
from tfdist.planning.plan import Plan
from tfdist.planning.report import Report
from tfdist.training.runs.result import CrossValidation

__version__ = "0.2.0"

__all__ = [
    "CrossValidation",
    "Finding",
    "Plan",
    "Report",
    "RunsFailed",
    "TfdistError",
    "TfdistWarning",
    "check",
    "cross_validate",
    "evaluate",
    "fit",
    "fit_many",
    "is_chief",
    "lazy",
    "load_weights",
    "plan",
    "predict",
    "rank",
    "setup",
    "size",
]


def __getattr__(name: str) -> ModuleType:
    if name == "survival":  # loaded on first use, because it needs Keras
        return importlib.import_module("tfdist.survival")
    raise AttributeError(f"module 'tfdist' has no attribute {name!r}")
