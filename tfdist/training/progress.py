"""Progress lines: one for each epoch or run, redrawn live in a terminal or notebook."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.1


class _Line:
    """A redrawable output line.

    It is silent at `verbose=0`. At `verbose=2`, or into a file, only finished lines are written.
    """

    def __init__(self, verbose: int | str) -> None:
        self._silent = verbose == 0
        self._in_terminal = sys.stdout.isatty()
        self._live = verbose in ("auto", 1) and (self._in_terminal or "ipykernel" in sys.modules)
        self._drawn_width, self._drawn_at = 0, 0.0

    def redraw(self, text: Callable[[], str]) -> None:
        if self._live and (now := time.monotonic()) - self._drawn_at >= _REDRAW_SECONDS:
            self._drawn_at = now
            # A line that wraps cannot be redrawn.
            width = shutil.get_terminal_size().columns - 1 if self._in_terminal else None
            self._draw(text()[:width])

    def finish(self, text: Callable[[], str]) -> None:
        if not self._silent:
            self._draw(text(), end="\n")
            self._drawn_width = 0

    def clear(self) -> None:
        if self._drawn_width:
            self._draw("", end="\r")

    def _draw(self, line: str, end: str = "") -> None:
        start = "\r" if self._drawn_width else ""
        print(start + line.ljust(self._drawn_width), end=end, flush=True)
        self._drawn_width = len(line)


class Progress:
    """The progress of one `fit`, `evaluate` or `predict`."""

    def __init__(self, verbose: int | str, steps: int | None, epochs: int | None = None) -> None:
        self._output, self._steps, self._epochs = _Line(verbose), steps, epochs
        self._epoch = self._done = 0
        self._advanced_at = time.monotonic()
        self._timed_steps, self._timed_seconds, self._rate = 0, 0.0, 0.0
        # What validation and callbacks took after each epoch.
        self._pauses: list[float] = []

    def begin(self, epoch: int, done: int = 0) -> None:
        now = time.monotonic()
        if self._done:
            self._pauses = [*self._pauses[-1:], now - self._advanced_at]
        self._epoch, self._advanced_at = epoch, now
        self._done, self._timed_steps, self._timed_seconds = done, 0, 0.0

    def advance(self, done: int, logs: dict[str, Any], compiled: bool) -> None:
        """Record that `done` steps have run. A run that `compiled` is left out of the rate."""
        now = time.monotonic()
        if not compiled:
            self._timed_steps += done - self._done
            self._timed_seconds += now - self._advanced_at
            self._rate = self._timed_steps / max(self._timed_seconds, 1e-9)
        self._done, self._advanced_at = done, now
        self._output.redraw(lambda: self._line(logs))

    def finish(self, logs: dict[str, Any]) -> None:
        self._steps = self._steps or self._done  # unknown until one pass has ended
        self._output.finish(lambda: self._line(logs))

    def _line(self, logs: dict[str, Any]) -> str:
        title = f"Epoch {self._epoch + 1}/{self._epochs} " if self._epochs else ""
        if self._steps:
            parts = [title + _bar(self._done, self._steps)]
        else:
            parts = [f"{title}{self._done}/?"]
        if self._rate:
            parts += [f"{self._rate:{',.0f' if self._rate >= 100 else '.3g'}} steps/s"]
        if self._rate and self._steps:
            parts += [f"{_clock(self._seconds_left(self._steps))} left"]
        parts += [f"{name}: {_number(value)}" for name, value in logs.items()]
        return " - ".join(parts)

    def _seconds_left(self, steps: int) -> float:
        later_epochs = self._epochs - self._epoch - 1 if self._epochs else 0
        # The first pause compiles the validation step.
        pause = self._pauses[1] if len(self._pauses) > 1 else 0.0
        return max(0, steps - self._done) / self._rate + later_epochs * (steps / self._rate + pause)


class RunsProgress:
    """The progress of many runs: a line for each one that ends, and one bar for all."""

    def __init__(self, verbose: int | str, epochs: Sequence[Any], devices: int) -> None:
        self._output, self._ended = _Line(verbose), set[int]()
        self._epochs = [each if isinstance(each, int) else 1 for each in epochs]
        at_once = min(devices, len(epochs))
        self._output.finish(lambda: f"tfdist: {len(epochs)} runs, {at_once} at a time")

    def advance(self, running: Mapping[int, int]) -> None:
        """Redraw the bar. `running` maps each active run to the epochs that it has finished."""
        done = sum(self._epochs[index] for index in self._ended) + sum(running.values())
        runs = f"{len(self._ended)} of {len(self._epochs)} runs finished"
        self._output.redraw(lambda: f"Epochs {_bar(done, sum(self._epochs) or 1)} - {runs}")

    def ended(self, index: int, history: Any, error: BaseException | None, stopped: bool) -> None:
        self._ended.add(index)
        if history is None:
            parts = ["stopped" if stopped else f"failed with {type(error).__name__}"]
        else:
            parts = [f"epoch {max(history.epoch, default=-1) + 1}/{self._epochs[index]}"]
            parts += [f"{name}: {_number(values[-1])}" for name, values in history.history.items()]
        self._output.finish(lambda: " - ".join([f"Run {index}", *parts]))

    def close(self) -> None:
        self._output.clear()


def _bar(done: int, total: int) -> str:
    filled = _BAR_WIDTH * min(done, total) // total
    return f"[{'=' * filled:<{_BAR_WIDTH}}] {done}/{total}"


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def _number(value: Any) -> str:
    if not isinstance(value, float):
        return " ".join(str(value).split())
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4e}"
