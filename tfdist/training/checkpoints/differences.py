"""Comparing a checkpoint's run with the call that would resume it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfdist.packing import alike
from tfdist.training.checkpoints.fingerprint import (
    StepFingerprint,
    calls_python,
    changed_condition,
    program_difference,
)


def fact_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first fact that differs, or return None.

    Facts that only one side has come from other versions of Keras or tfdist, and are ignored.
    """
    for name, value in now.items():
        before = then.get(name, value)
        if before != value and repr(before) != repr(value):  # NaN differs from itself
            return f"{name} was {_shown(before)}, and is now {_shown(value)}"
    return None


def trace_difference(then: StepFingerprint | None, now: StepFingerprint | None) -> str | None:
    """Describe how two traces differ. Return None if they match or cannot be compared."""
    if then is None or now is None or changed_condition(then, now):
        return None
    return program_difference(then, now)


def trace_obstacle(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Return why the traces cannot show whether two models are the same, or None if they can."""
    if "program" not in then:
        return "the checkpoint is in format 1"
    if then["program"] is None or now["program"] is None:
        return "the model runs eagerly"
    if program_difference(then["program"], now["program"]) is None:
        return None
    condition = changed_condition(then["program"], now["program"])
    return condition and f"the {condition} has changed"


def model_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Compare two descriptions of a model: its facts, its settings and its traced step."""
    if difference := fact_difference(then["model"], now["model"]):
        return difference
    setting = fact_difference(then.get("settings", {}), now["settings"])
    if trace_obstacle(then, now) or calls_python(now["program"]):
        return setting or trace_difference(then.get("program"), now["program"])
    # A setting names a difference more clearly, but counts only if the trace differs too.
    traced = program_difference(then["program"], now["program"])
    return traced and (setting or traced)


def data_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Compare the arrays of two calls. Streams are compared as they are read again."""
    if "arrays" not in then:  # checkpoint format 1
        return None if then["data"] == now["data"] else "the training data has other values"
    for name, summaries in now["arrays"].items():
        if not alike(then["arrays"].get(name, summaries), summaries):
            return f"{name} has other values"
    return None


def _shown(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value
