"""What `cross_validate` returns. It loads no framework, so `import tfdist` can name it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras
    import numpy as np


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """The result of `cross_validate`. Each list has one entry for each fold.

    Attributes:
        models: The trained models.
        histories: Their Keras `History` objects.
        scores: The loss and metrics on the fold's held-out rows, by name.
        predictions: For each row in its original order, the prediction of the model that did not
            see it. A row that several folds hold out gets their mean, and one that none does, NaN.
        folds: The numbers of the fold's training rows, and of its held-out rows.
    """

    models: list[keras.Model]
    histories: list[keras.callbacks.History]
    scores: list[dict[str, Any]]
    predictions: Any
    folds: list[tuple[np.ndarray, np.ndarray]]

    def __repr__(self) -> str:
        return f"CrossValidation(scores={self.scores})"
