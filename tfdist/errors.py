"""The errors and warnings that tfdist raises."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

# The start of every suggested fix that ends with a call of `tfdist.setup`.
RESTART = "Restart the process or kernel, and before importing keras or tensorflow, call"


@dataclass(frozen=True)
class Finding:
    """A problem or a note that a check reports.

    Attributes:
        code: A stable identifier. docs/troubleshooting.md lists them all.
        severity: "error", "warning" or "info". An error stops `fit`.
        message: What was found.
        fix: What to do about it.
    """

    code: str
    severity: Severity
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.message} {self.fix} [{self.code}]"


class TfdistError(Exception):
    """Base of every tfdist error. The message names the cause and the fix."""


class InputError(TfdistError, ValueError):
    """A model, data or argument that cannot be used. A ValueError too, as Keras's are."""


class HardwareError(TfdistError, RuntimeError):
    """The requested backend, devices or strategy cannot run in this process."""


class CheckError(HardwareError):
    """One or more checks failed. `args` holds their findings."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class OutOfMemory(HardwareError):
    """A step does not fit in device memory.

    The step raises it with no message, and the supervisor then retries or explains.
    """

    def __init__(self, *message: str, unharmed: bool = False, worth_trying: bool = False) -> None:
        super().__init__(*message)
        # unharmed: the state is as it was before the step. worth_trying: the step has not run, so
        # it may still fit.
        self.unharmed, self.worth_trying = unharmed, worth_trying


class XlaRefused(HardwareError):
    """XLA cannot compile a step. No state has changed, and the message is XLA's own."""


class JobError(TfdistError, RuntimeError):
    """The ranks of a job disagree, or another rank has failed."""


class CheckpointError(TfdistError):
    """A checkpoint cannot be written, or cannot be resumed from."""


class Diverged(TfdistError):
    """The loss has become NaN or infinite."""


class RunsFailed(TfdistError):
    """Some runs of `fit_many` or `cross_validate` failed. The others have trained their models.

    Attributes:
        errors: Each failure, by the index of its run.
        histories: Every run's `History` in order, with None for a run that failed.
    """

    def __init__(self, errors: Mapping[int, BaseException], histories: Sequence[Any]) -> None:
        causes = (f"Run {index}: {type(each).__name__}: {each}" for index, each in errors.items())
        summary = f"{len(errors)} of {len(histories)} runs failed. Any others have finished."
        super().__init__("\n".join([summary, *causes]))
        self.errors, self.histories = dict(errors), list(histories)


class TfdistWarning(UserWarning):
    """The class of every tfdist warning: the run goes on, but perhaps not as expected."""


def warn(message: str | Finding) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    inside = os.path.dirname(__file__) + os.sep, contextlib.__file__
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(TfdistWarning(message), stacklevel=level)


def warn_or_raise(findings: Iterable[Finding]) -> None:
    """Issue each warning among `findings`, then raise CheckError if any is an error."""
    findings = list(findings)
    for finding in findings:
        if finding.severity == "warning":
            warn(finding)
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise CheckError(*errors)


def findings_of(raised: TfdistError | TfdistWarning) -> tuple[Finding, ...]:
    """Convert a tfdist error or warning to findings.

    A plain message is split after its first sentence, into the cause and the fix.
    """
    if isinstance(raised.args[0], Finding):
        return raised.args
    cause, stop, fix = str(raised).partition(". ")
    if isinstance(raised, TfdistWarning):
        return (Finding("caution", "warning", cause + stop.strip(), fix),)
    code = "bad-input" if isinstance(raised, InputError) else "cannot-run"
    return (Finding(code, "error", cause + stop.strip(), fix),)


def too_late_for_cpu_devices(framework: str, count: int) -> HardwareError:
    return HardwareError(
        f"{framework} has already started, so it cannot make {count} CPU devices now. Call "
        f"`tfdist.setup(cpu_devices={count})` before any model or tensor is made; in a "
        "notebook, restart the kernel first."
    )


def did_you_mean(name: object, choices: Iterable[object]) -> str:
    """Return ' Did you mean "..."?' for the nearest choice, or "" if none is near."""
    by_folded_name = {str(choice).casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded_name, n=1, cutoff=0.5)
    return f' Did you mean "{by_folded_name[nearest[0]]}"?' if nearest else ""
