"""Reporting an extension that turns the GIL back on in a free-threaded Python."""

import re
from pathlib import Path

from wheelgrid.machine.progress import Emit, Notice
from wheelgrid.model.axes import is_free_threaded
from wheelgrid.model.findings import finding
from wheelgrid.model.records import CellRecord
from wheelgrid.model.waivers import waived_globs
from wheelgrid.model.wheelfile import top_level_modules

_CODE = "gil-enabled"
# CPython warns so once in a process, of the first such module.
_WARNING = re.compile(rb"\(GIL\) has been enabled to load module '([\w.]+)'")


def with_gil_findings(record: CellRecord, wheel: Path, log: Path, emit: Emit) -> CellRecord:
    """Returns the record with a warning for each module that turned the GIL on, in the import or in a test."""
    settings = record.settings
    if not is_free_threaded(settings.python) or not record.audit or waived_globs(settings.audit.waive, _CODE):
        return record
    with log.open("rb") as lines:
        modules = sorted({match[1].decode() for line in lines if (match := _WARNING.search(line))})
    own = tuple(f"{module}." for module in top_level_modules(wheel))
    findings = [found for found in record.audit.findings if found.code != _CODE]
    for module in modules:
        if f"{module}.".startswith(own):
            message = "Once it is safe without, declare that with Py_mod_gil, or pybind11's mod_gil_not_used."
        else:
            message = "It is not part of the wheel, but the wheel's own modules may not have been tested without it."
        findings.append(finding(_CODE, f"Importing {module} turns the GIL back on. {message}"))
        emit(Notice(findings[-1].message, record.id, warning=True))
    return record.changed(audit=record.audit.changed(findings=tuple(findings)))
