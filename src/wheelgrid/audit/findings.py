"""What an audit reports."""

from typing import Literal

from wheelgrid.stored import Value

# Each stable code, and whether it fails the wheel or only warns.
CODES: dict[str, Literal["error", "warning"]] = {}


class Finding(Value):
    code: str
    severity: Literal["error", "warning", "waived"]
    message: str
    member: str | None = None


class AuditResult(Value):
    findings: tuple[Finding, ...] = ()
    # For each library that holds GPU code, its targets: sm_80, sm_90a, compute_90.
    gpu_code: dict[str, tuple[str, ...]] = {}

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")
