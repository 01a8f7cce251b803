"""The report that `tfdist.check` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Any, get_args

from tfdist.errors import Finding, Severity


@dataclass(frozen=True)
class Report:
    """The result of `tfdist.check`. Printing it lists the findings, the most severe first.

    Attributes:
        findings: Every error, warning and note that the checks found.
    """

    findings: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether `fit` would start: no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        gravest_first = sorted(self.findings, key=lambda f: get_args(Severity).index(f.severity))
        return "\n".join(map(_paragraph, gravest_first)) or "No problems found."

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _paragraph(finding: Finding) -> str:
    cause = f"{finding.severity} [{finding.code}] {finding.message}"
    # The fix stays on one line, so that its commands can be copied.
    return f"{textwrap.fill(cause, 100, subsequent_indent='  ')}\n  Fix: {finding.fix}"
