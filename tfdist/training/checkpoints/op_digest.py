"""A digest of the ops and constants of a traced step."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from typing import Any

import numpy as np

from tfdist.packing import summarize

# Computed constants, such as adapted statistics, differ in their last digits between machines.
_SCALAR_TOLERANCE, _ARRAY_TOLERANCE = 1e-6, 1e-4


class OpDigest:
    """A running hash of a trace's ops and constants, in order, without process-specific names."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.ops: Counter[str] = Counter()
        # For each float constant: its value or weighted sum, a tolerance, and whether it is scalar.
        self.floats: list[tuple[float, float, bool]] = []

    def note(self, *facts: Any) -> None:
        self.digest.update(repr(facts).encode())

    def op(self, name: str, *facts: Any) -> None:
        self.ops[name] += 1
        self.note(name, *facts)

    def constant(self, value: Any) -> None:
        array = np.asarray(value)
        self.note(array.dtype.name, array.shape)
        if array.size == 1 and "float" in array.dtype.name and math.isfinite(array.item()):
            self.floats.append((array.item(), _SCALAR_TOLERANCE * abs(array.item()), True))
        elif array.size == 1:
            self.note(array.item())
        else:
            checksum, sums, norms = summarize(array, groups=1)
            self.note(checksum)
            for total, norm in zip(sums, norms, strict=True):
                self.floats.append((total, _ARRAY_TOLERANCE * norm, False))
