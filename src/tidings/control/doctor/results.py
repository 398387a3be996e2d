"""The results of `tidings doctor`."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

Status = Literal["ok", "warn", "fail"]


class Check(Struct):
    """One line of the report."""

    name: str
    status: Status
    detail: str
    fix: str | None = None


class Finding(NamedTuple):
    """One problem that a check found. `summarize_findings` reduces a check's findings to a `Check`."""

    status: Status
    detail: str
    fix: str


def summarize_findings(name: str, findings: Iterable[Finding], ok_detail: str) -> Check:
    """Return a Check that shows the most severe finding and counts the other findings.

    If `findings` is empty, the Check's status is `ok` and its detail is `ok_detail`.
    """
    by_severity = sorted(findings, key=lambda finding: finding.status != "fail")
    if not by_severity:
        return Check(name, "ok", ok_detail)
    status, detail, fix = by_severity[0]
    return Check(
        name, status, f"{detail} ({len(by_severity) - 1} more found.)" if by_severity[1:] else detail, fix
    )
