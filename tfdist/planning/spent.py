"""Where a call's time went, and what the user could do about it."""

from __future__ import annotations

from typing import NamedTuple

# A shorter run is mostly its start, and says nothing of a long one.
_LEAST_STEPS = 50
_STARVED_SHARE = 0.25
# A step this quick, on this few rows, spends most of its time launching kernels.
_QUICK_SECONDS = 1e-3
_FEW_ROWS_ON_A_CPU, _FEW_ROWS = 16, 128


class Spent(NamedTuple):
    """The seconds that one process spent on each part of a call. They add up to the whole call."""

    compile: float
    input: float
    compute: float
    # None where it cannot be told from `compute`.
    communication: float | None
    # Callbacks, checkpoints and checks.
    other: float

    def __str__(self) -> str:
        parts = [
            f"{name} {part:.2f} s" for name, part in self._asdict().items() if part is not None
        ]
        return ", ".join(parts) + " (compute includes communication)" * (self.communication is None)


def advise(spent: Spent, steps: int, rows_a_device: int, on_cpu: bool) -> str | None:
    if steps < _LEAST_STEPS:
        return None
    communication = spent.communication or 0.0
    running = spent.input + spent.compute + communication
    if spent.input > _STARVED_SHARE * running:
        return (
            f"The device waited for input {spent.input / running:.0%} of the time. Pass arrays, "
            "cache the dataset, map it with num_parallel_calls, or give a PyDataset more workers."
        )
    larger = "A larger batch_size would train more rows a second"
    if communication > spent.compute:
        return (
            f'Communication took longer than computing. {larger}, and so might strategy="single".'
        )
    few = rows_a_device <= (_FEW_ROWS_ON_A_CPU if on_cpu else _FEW_ROWS)
    if few and spent.compute / steps < _QUICK_SECONDS:
        return f"With {rows_a_device} rows a step, the device has too little to do. {larger}."
    return None
