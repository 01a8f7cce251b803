"""DeepHit, its loss, its scores and its plots. Importing this registers its objects with Keras."""

from typing import TYPE_CHECKING, Any

from tfdist.survival import _outcomes
from tfdist.survival._bootstrap import bootstrap_interval
from tfdist.survival._brier import brier_score, integrated_brier_score
from tfdist.survival._calibration import Calibration, calibration, calibration_interval
from tfdist.survival._callbacks import ValidationConcordance
from tfdist.survival._concordance import concordance_td, harrell_concordance, uno_concordance
from tfdist.survival._curves import Curves
from tfdist.survival._deephit import DeepHit
from tfdist.survival._ensemble import DeepHitEnsemble
from tfdist.survival._grid import TimeGrid
from tfdist.survival._horizon import CalibrationCurve, DecisionCurve, Horizon
from tfdist.survival._loss import DeepHitLoss
from tfdist.survival._observed import aalen_johansen
from tfdist.survival._plots import (
    plot_calibration,
    plot_calibration_curve,
    plot_decision_curve,
    plot_history,
    plot_incidence,
    plot_survival,
)

if TYPE_CHECKING:
    from tfdist.survival._estimator import DeepHitEstimator as DeepHitEstimator
    from tfdist.survival._study import Study as Study

# Leaves out DeepHitEstimator and Study, so that `import *` works without pandas.
__all__ = [
    "Calibration",
    "CalibrationCurve",
    "Curves",
    "DecisionCurve",
    "DeepHit",
    "DeepHitEnsemble",
    "DeepHitLoss",
    "Horizon",
    "TimeGrid",
    "ValidationConcordance",
    "aalen_johansen",
    "bootstrap_interval",
    "brier_score",
    "calibration",
    "calibration_interval",
    "concordance_td",
    "harrell_concordance",
    "integrated_brier_score",
    "plot_calibration",
    "plot_calibration_curve",
    "plot_decision_curve",
    "plot_history",
    "plot_incidence",
    "plot_survival",
    "uno_concordance",
]


def __getattr__(name: str) -> Any:
    if name not in ("DeepHitEstimator", "Study"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _outcomes.needing_extra():
        from tfdist.survival import _estimator
    return getattr(_estimator, name)


def __dir__() -> list[str]:
    return [*__all__, "DeepHitEstimator", "Study"]
