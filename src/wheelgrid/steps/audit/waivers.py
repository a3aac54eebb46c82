"""Letting findings through."""

from collections.abc import Iterable

from wheelgrid.base.globs import member_matches
from wheelgrid.model.config.settings import Waiver
from wheelgrid.model.findings import Finding
from wheelgrid.model.waivers import read_waivers


def apply_waivers(findings: Iterable[Finding], waivers: Iterable[str | Waiver]) -> list[Finding]:
    """Returns the findings, with those that a waiver matches marked as waived and given its reason."""
    rules = read_waivers(waivers)

    def judge(finding: Finding) -> Finding:
        for code, glob, reason in rules:
            if code == finding.code and member_matches(finding.member or "", glob):
                return finding.changed(severity="waived", message=finding.message + (reason and f" Waived: {reason}"))
        return finding

    return [judge(finding) for finding in findings]
