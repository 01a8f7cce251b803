"""The steps of a training run that every task shares."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import tfdist
from tfdist.cli._config import Config


@dataclasses.dataclass(frozen=True)
class Trained:
    """The result of a task. `manifest` is whatever prediction needs besides the model."""

    model: Any
    metrics: dict[str, Any]
    manifest: dict[str, Any]
    report: str | None = None


def start(config: Config, backend: str | None = None) -> None:
    """Set up the devices and the seed. Call it before anything imports Keras."""
    tfdist.setup(config.cpu_devices, backend)
    import keras

    keras.utils.set_random_seed(config.seed)


def fit(
    config: Config,
    checkpoints: Path,
    model: Any,
    x: Any,
    y: Any = None,
    *,
    validation_data: Any,
    **arguments: Any,
) -> dict[str, Any]:
    """Train, and return the number of epochs and the plan's headline, for the metrics."""
    from tfdist.stopping import require_finite_loss, stopping_callbacks

    patience = None if validation_data is None else config.training.patience
    history = tfdist.fit(
        model,
        x,
        y,
        validation_data=validation_data,
        epochs=config.training.epochs,
        callbacks=stopping_callbacks(patience),
        verbose="auto",
        strategy=config.strategy,
        seed=config.seed,
        checkpoint_dir=checkpoints,
        **arguments,
    )
    require_finite_loss(history, "Lower the learning rate.")
    return {"epochs": len(history.history["loss"]), "plan": history.plan.headline}
