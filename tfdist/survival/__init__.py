"""DeepHit, its loss, its time grid and its scores. Importing this registers them with Keras."""

from tfdist.survival._deephit import DeepHit
from tfdist.survival._grid import TimeGrid
from tfdist.survival._loss import DeepHitLoss
from tfdist.survival._metrics import concordance_td, integrated_brier_score

__all__ = ["DeepHit", "DeepHitLoss", "TimeGrid", "concordance_td", "integrated_brier_score"]
