"""Deciding from a step's arithmetic whether it gains from several GPUs."""

from __future__ import annotations

from dataclasses import replace

from tfdist.hardware.description import Hardware
from tfdist.planning.facts import Facts
from tfdist.planning.plan import Topology
from tfdist.planning.reasons import Listing, Reason, Why
from tfdist.planning.splitting import SplitFacts

# Assumed, and listed in docs/planning.md. They are constants, not measurements, so that the same
# call always gets the same plan.
_FLOPS_A_SECOND = 4e12
_LINK_BYTES_A_SECOND = {"PCIe": 8e9, "NVLink": 80e9}
_SECONDS_AN_EXCHANGE = 1e-4
# A step counts as split if at least this share of its work is proven to split.
MOST_OF_THE_WORK = 0.5


def reason_for_one_gpu(hardware: Hardware, facts: Facts, topology: Topology) -> Reason | None:
    """Return why one GPU is quicker than several, or None if it is not or that is unknown."""
    step = facts.split if hardware.backend == "tensorflow" else _as_partitioned(facts)
    if step is None:
        return None
    replicas = topology.replicas
    link = _LINK_BYTES_A_SECOND[hardware.gpus[0].link if hardware.gpus else "PCIe"]
    if not _gains(replace(step, share=1), replicas, link):
        return Why.TOO_LITTLE_WORK(step.work / 1e9)
    if step.share < MOST_OF_THE_WORK and not topology.on_mesh and not _gains(step, replicas, link):
        return Why.TOO_LITTLE_SPLIT(step.share, Listing(step.unproven))
    return None


def _gains(step: SplitFacts, replicas: int, link: float) -> bool:
    others = (replicas - 1) / replicas
    saved = step.work * step.share * others / _FLOPS_A_SECOND
    # Even with nothing to exchange, the replicas must be started and waited for.
    waiting = (1 + step.exchanges) * _SECONDS_AN_EXCHANGE
    return saved > waiting + 2 * others * step.sent_bytes / link


def _as_partitioned(facts: Facts) -> SplitFacts | None:
    """Describe the step as XLA partitions it: fully split, with one sum of the gradients."""
    footprint, rows = facts.footprint, facts.rows
    if footprint.profile is None:
        return None
    flops = footprint.profile.flops
    return SplitFacts(
        work=flops.fixed + (flops.per_row + flops.per_pair * rows) * rows,
        share=1,
        sent_bytes=sum(weight.bytes for weight in footprint.weights if weight.trains),
        exchanges=1,
    )
