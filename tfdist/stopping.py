"""Early stopping, as the estimator and the command line set it up."""

from __future__ import annotations

import math

import keras

from tfdist.errors import Diverged


def stopping_callbacks(patience: int | None, score: str = "loss") -> list[keras.callbacks.Callback]:
    """Return callbacks that stop at a NaN, or after `patience` epochs with no better `score`."""
    callbacks = [keras.callbacks.TerminateOnNaN()]
    if patience is not None:
        mode = "min" if score == "loss" else "max"
        callbacks.append(
            keras.callbacks.EarlyStopping(
                f"val_{score}", patience=patience, mode=mode, restore_best_weights=True
            )
        )
    return callbacks


def require_finite_loss(history: keras.callbacks.History, fix: str) -> None:
    losses = history.history.get("loss", [])
    if losses and not math.isfinite(losses[-1]):
        raise Diverged(
            f"The loss became {losses[-1]} in epoch {len(losses)}, so nothing was saved. {fix}"
        )
