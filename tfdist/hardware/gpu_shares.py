"""Sharing a host's GPUs among the ranks that run on it."""

from __future__ import annotations


def own_gpus(local_rank: int, ranks: int, gpus: int) -> range:
    """Return a rank's equal share. A mesh uses all of it, and other strategies its first GPU."""
    each = max(1, gpus // ranks)
    first = local_rank * each % gpus
    return range(first, first + each)
