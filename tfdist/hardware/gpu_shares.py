"""Sharing a host's GPUs among the ranks that run on it."""

from __future__ import annotations


def own_gpus(local_rank: int, ranks: int, gpus: int) -> range:
    """Return the indices of a rank's GPUs. A mesh uses them all, and other strategies the first."""
    each = max(1, gpus // ranks)
    first = local_rank * each % gpus
    return range(first, first + each)
