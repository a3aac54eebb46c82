"""Telling whether the nightly or the change made a cell fail."""

from dataclasses import replace

from wheelgrid.base.errors import CellError, InfrastructureError
from wheelgrid.machine.progress import Notice
from wheelgrid.model.records import CellRecord, Lock, Pin
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.runs import flow
from wheelgrid.runs.nightly.lastgood import last_good_file
from wheelgrid.runs.replay.recorded import read_recorded
from wheelgrid.runs.replay.swap import run_with_framework


def assign_blame(outcome: flow.Outcome) -> flow.Outcome:
    """Runs each failed cell again on the last good framework. The cell's own result stands."""
    planned = outcome.planned
    path = last_good_file(planned)
    good = Lock.read(path).cells if path.is_file() else {}
    verdicts = {}
    for record in (record for record in outcome.records if record.status == "failed" and record.framework):
        pin = good[record.id].framework if record.id in good else None
        verdicts[record.id] = _verdict(outcome, record, pin) if pin else "No green run has left a framework to try."
    return replace(outcome, blame=verdicts)


def _verdict(outcome: flow.Outcome, record: CellRecord, good: Pin) -> str:
    planned = outcome.planned
    assert record.framework
    last = f"the last good {good.name} {good.version}"
    if good.sha256 == record.framework.sha256:
        return f"The change is to blame: this already is {last}."
    planned.request.emit(Notice(f"Retrying on {last}.", record.id))
    recorded = read_recorded(str(planned.folder.record_file(record.id)), planned.machine.network)
    quiet = replace(planned.request, emit=lambda _: None)
    folder = RunFolder(planned.folder.path / "blame" / record.id)
    try:
        again = run_with_framework(quiet, recorded, good, folder, then_test=record.step == "test")
    except (CellError, InfrastructureError) as error:
        return f"It could not be tried on {last}: {error.problem}"
    if again.status in ("passed", "untested"):
        short_of_tests = "builds and imports" if again.import_only else "builds and passes the audit"
        success = "passes" if again.status == "passed" else short_of_tests
        return f"The nightly is to blame: the same source {success} on {last}."
    cause = (again.cause or "").partition("\n")[0]
    if again.status == "failed" and again.step != "lock":
        otherwise = "" if again.cause == record.cause else f" There: {cause}"
        return f"The change is to blame: it also fails on {last}.{otherwise}"
    return f"It could not be tried on {last}: {cause}"
