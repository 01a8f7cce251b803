"""The size of an axis, as an integer times the sizes that are known only when the step runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

_symbols = itertools.count()
# Stands for an unknown size in estimates of work and bytes, which decide no result.
_LIKELY = 32


@dataclass(frozen=True, slots=True)
class Size:
    factor: int
    symbols: tuple[int, ...] = ()
    # Whether it derives from a batch's row count. A hint of where to split, never part of a proof.
    batched: bool = field(default=False, compare=False)

    @staticmethod
    def unknown(batched: bool = False) -> Size:
        return Size(1, (next(_symbols),), batched)

    @property
    def constant(self) -> int | None:
        return None if self.symbols else self.factor

    @property
    def estimate(self) -> int:
        return int(self.factor * _LIKELY ** len(self.symbols))

    def as_batched(self) -> Size:
        return self if self.batched else Size(self.factor, self.symbols, True)

    def __mul__(self, other: Size) -> Size:
        factor = self.factor * other.factor
        symbols = tuple(sorted(self.symbols + other.symbols)) if factor else ()
        return Size(factor, symbols, self.batched or other.batched)

    def plus(self, other: Size) -> Size | None:
        """Return the sum, or None if it is not a product of known terms."""
        if not (self.factor and other.factor):
            return self if self.factor else other
        if self.symbols != other.symbols:
            return None
        factor = self.factor + other.factor
        return Size(factor, self.symbols if factor else (), self.batched or other.batched)

    def over(self, other: Size) -> Size | None:
        """Return the quotient, or None unless the division is sure to leave no remainder."""
        left = list(self.symbols)
        for symbol in other.symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        if not other.factor or self.factor % other.factor:
            return None
        return Size(self.factor // other.factor, tuple(left), self.batched and not other.batched)

    def ratio(self, other: Size) -> Fraction | None:
        comparable = self.symbols == other.symbols and self.factor and other.factor
        return Fraction(self.factor, other.factor) if comparable else None


ZERO, ONE, MINUS_ONE = Size(0), Size(1), Size(-1)
# The rows of the batch, where the step is to serve any number from 2 up.
ANY_ROWS = Size(1, (-1,), batched=True)


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        total *= size
    return total
