"""The audit of one wheel: read it once, run every check, apply the waivers."""

from pathlib import Path

from wheelgrid.model.findings import AuditResult
from wheelgrid.steps.audit.checks.gpu import check_gpu
from wheelgrid.steps.audit.checks.libraries import check_libraries
from wheelgrid.steps.audit.checks.loading import check_loading
from wheelgrid.steps.audit.checks.metadata import check_metadata
from wheelgrid.steps.audit.checks.modules import check_modules
from wheelgrid.steps.audit.checks.symbols import check_symbols
from wheelgrid.steps.audit.checks.tags import check_tags
from wheelgrid.steps.audit.expectation import Expectation
from wheelgrid.steps.audit.readers.contents import read_wheel
from wheelgrid.steps.audit.readers.exports import Provider
from wheelgrid.steps.audit.scope import Scope
from wheelgrid.steps.audit.waivers import apply_waivers

__all__ = ["Expectation", "audit_wheel"]

_SEVERITIES = ("error", "warning", "waived")


def audit_wheel(wheel: Path, expectation: Expectation, cache: Path | None = None) -> AuditResult:
    """Returns the findings, errors first. Raises CellError for a file that cannot be read as a wheel."""
    earlier = apply_waivers(expectation.findings, expectation.waive)
    contents = read_wheel(wheel, expectation.python)
    framework = Provider(expectation.framework, cache, expectation.framework_site) if expectation.framework else None
    dependencies = [Provider(path, cache) for path in expectation.dependencies]
    scope = Scope(contents, framework, dependencies, resolved=expectation.resolved)
    loading = list(check_loading(scope))
    findings = [
        *check_tags(contents, expectation),
        *check_gpu(contents, expectation),
        *loading,
        *check_symbols(scope, {finding.member for finding in loading}),
        *check_libraries(contents, framework),
        *check_modules(scope, expectation),
        *check_metadata(contents),
    ]
    findings = earlier + apply_waivers(findings, expectation.waive)
    return AuditResult(
        findings=tuple(sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))),
        gpu_code={member: code.targets for member, code in contents.gpu_code.items() if code.targets},
    )
