"""Timing the exchange of gradients by itself, since a compiled step has no clock."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Hashable

# In float32 values. A longer buffer is limited by bandwidth alone, and may not fit on the device.
_MOST_VALUES = 1 << 20

_seconds: dict[tuple[Hashable, int], float] = {}


def time_exchange(
    route: Hashable, values: int, make_sum: Callable[[int], Callable[[], object]]
) -> float:
    """Return the seconds that it takes to sum `values` numbers over a route's devices.

    `make_sum(n)` returns a function that sums n values and waits for the result.
    """
    timed = min(_MOST_VALUES, 1 << values.bit_length())
    if (route, timed) not in _seconds:
        _seconds[route, timed] = min(timeit.repeat(make_sum(timed), number=1, repeat=5))
    return _seconds[route, timed] * max(1.0, values / timed)
