"""The hyperparameters of a DeepHit fit. Their defaults were chosen on validation rows.

This loads no framework, so that the command line can read the defaults before `tfdist.setup`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Monitor = Literal["loss", "concordance"]


@dataclass(kw_only=True, eq=False)
class Settings:
    members: int = 5
    max_bins: int = 48
    shared_units: Sequence[int] = (64,)
    head_units: Sequence[int] = (32,)
    dropout: float = 0.3
    time_basis: int = 16
    alpha: float = 0.5
    sigma: float = 0.3
    learning_rate: float = 0.005
    weight_decay: float = 0.3
    epochs: int = 100
    batch_size: int = 128
    patience: int | None = 10
    monitor: Monitor = "loss"
    seed: int = 0
    strategy: Any = "auto"
