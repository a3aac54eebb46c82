"""What an audit reports."""

from typing import Literal

from wheelgrid.model.stored import Value

# Each stable code, and whether it fails the wheel or only warns.
CODES: dict[str, Literal["error", "warning"]] = {
    "no-kernels": "error",
    "gpu-arch-missing": "error",
    "library-archs-unmatched": "error",
    "cuda-major": "error",
    "undefined-symbol": "error",
    "cxx-abi": "error",
    "library-missing": "error",
    "toolkit-library": "error",
    "undeclared-import": "error",
    "library-malformed": "error",
    "bundled-driver": "error",
    "bundled-framework": "error",
    "machine": "error",
    "platform-tag": "error",
    "python-tag": "error",
    "stable-abi": "error",
    "glibc": "error",
    "record": "error",
    "name-mismatch": "error",
    "version-mismatch": "error",
    "symbols-unchecked": "warning",
    "tags-differ": "warning",
    "build-rpath": "warning",
    "stray-file": "warning",
    "framework-undeclared": "warning",
}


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


def finding(code: str, message: str, member: str | None = None) -> Finding:
    return Finding(code=code, severity=CODES[code], message=_printable(message), member=member)


def _printable(text: str) -> str:
    # Names come from a stranger's file, and end up on a terminal.
    return "".join(character if character.isprintable() else "?" for character in text)
