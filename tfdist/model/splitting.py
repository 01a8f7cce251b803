"""How the loss terms and updates of a JAX model's micro-batches combine into the whole batch's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tfdist.model.forward import PureModel
from tfdist.planning.splitting import Unproven

# "join" is for a loss term with one entry a row, which the user's compute_loss must see as such.
Merge = Literal["mean", "sum", "join"]


@dataclass
class SplitRules:
    """How to merge each loss term and update of the micro-batches, by its key in `Forward`.

    If there is an `obstacle`, the batch must stay whole.
    """

    obstacle: Unproven | None = None
    losses: dict[tuple[int, int], Merge] = field(default_factory=dict)
    updates: dict[int, Merge] = field(default_factory=dict)

    def sums_updates(self, pure: PureModel, index: int) -> bool:
        declared = "sum" if pure.variables[index].aggregation == "sum" else "mean"
        return self.updates.get(index, declared) == "sum"
