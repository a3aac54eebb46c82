"""Letting findings through."""

from collections.abc import Iterable

from wheelgrid.base.errors import ConfigError, suggest
from wheelgrid.base.globs import member_matches
from wheelgrid.model.config.settings import Waiver
from wheelgrid.model.findings import CODES, Finding


def apply_waivers(findings: Iterable[Finding], waivers: Iterable[str | Waiver]) -> list[Finding]:
    """Returns the findings, with those that a waiver matches marked as waived and given its reason."""
    rules = [_read(waiver) for waiver in waivers]

    def judge(finding: Finding) -> Finding:
        for code, glob, reason in rules:
            if code == finding.code and member_matches(finding.member or "", glob):
                return finding.changed(severity="waived", message=finding.message + reason)
        return finding

    return [judge(finding) for finding in findings]


def _read(waiver: str | Waiver) -> tuple[str, str, str]:
    if isinstance(waiver, str):
        (code, _, glob), reason = waiver.partition(":"), ""
    else:
        code, glob, reason = waiver.code, waiver.member, f" Waived: {' '.join(waiver.reason.split())}"
    if code not in CODES:
        raise ConfigError(f"Cannot waive '{code}': the audit has no such code.", suggest(code, CODES))
    return code, glob or "*", reason
