"""What runs, where, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Plan:
    strategy: str
    backend: str
    replicas: int
    devices: tuple[str, ...]
    xla: bool = False
    reason: str

    def __str__(self) -> str:
        first, last = self.devices[0], self.devices[-1]
        devices = ", ".join(self.devices) if len(self.devices) <= 4 else f"{first} to {last}"
        return (
            f"tfdist: {self.strategy} on {devices} "
            f"({self.backend}, XLA {'on' if self.xla else 'off'}): {self.reason}"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
