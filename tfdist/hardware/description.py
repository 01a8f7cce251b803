"""The machine as one immutable value."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    backend: str
    # GPUs, or the logical CPU devices that stand in for them: ("GPU:0", "GPU:1").
    accelerators: tuple[str, ...] = ()
    xla_linked: bool = True
    processes: int = 1

    @property
    def first_device(self) -> str:
        return self.accelerators[0] if self.accelerators else "CPU:0"


def is_cpu(device: str) -> bool:
    return device.startswith("CPU")
