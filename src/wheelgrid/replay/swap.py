"""Running a recorded cell with another framework wheel, and all else held fixed."""

from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelgrid import flow
from wheelgrid.errors import CellError, InfrastructureError
from wheelgrid.lock.framework import inspect
from wheelgrid.lock.index import Target
from wheelgrid.lock.resolve import Request as Resolution
from wheelgrid.lock.resolve import resolve
from wheelgrid.network import as_url
from wheelgrid.nightly.lastgood import last_good_file
from wheelgrid.progress import Notice
from wheelgrid.records import CellLock, CellRecord, Environment, Lock, Pin
from wheelgrid.replay.recorded import Recorded, read_recorded, replaying_machine, run_recorded
from wheelgrid.request import Request
from wheelgrid.run import Options
from wheelgrid.runfolder import RunFolder
from wheelgrid.source.git import find_checkout


def run_with_framework(
    request: Request, recorded: Recorded, pin: Pin, folder: RunFolder, *, then_test: bool
) -> CellRecord:
    lock, cell_id = recorded.lock, recorded.record.id
    swapped, dependencies = _swap(request, recorded, pin)
    recorded = replace(recorded, lock_bytes=lock.changed(cells={cell_id: swapped}).to_json().encode())
    options = Options(reuse=request.reuse, dependencies=dependencies)
    return run_recorded(request, recorded, folder, options, then_test=then_test).records[0]


def _swap(request: Request, recorded: Recorded, pin: Pin) -> tuple[CellLock, dict[str, tuple[Pin, ...]]]:
    """The cell's lock, and the wheel's recorded dependencies if they still stand as they are.

    Only what the other framework wheel requires differently is resolved again, such as a pinned cuDNN.
    """
    record, machine = recorded.record, replaying_machine(request)
    locked, settings = recorded.lock.cells[record.id], record.settings
    assert locked.framework
    pin, new = inspect(machine, pin, needed=True)
    old = inspect(machine, locked.framework, needed=False)[1]
    freed = {canonicalize_name(Requirement(text).name) for text in set(new.requires) - set(old.requires)}
    if not freed:
        return locked.changed(framework=pin), record.dependencies
    indexes = tuple(as_url(index, find_checkout(request.source)) for index in settings.package.indexes)

    def adjusted(environment: Environment, more: tuple[Pin, ...] = ()) -> Environment:
        kept = {p.name if p.name in freed else f"{p.name}=={p.version}" for p in (*environment.packages, *more)}
        target = Target(settings.python, settings.arch, environment.glibc)
        return environment.changed(packages=resolve(machine, Resolution(target, tuple(sorted(kept)), new, indexes)))

    suites = {name: adjusted(suite, record.dependencies.get(name, ())) for name, suite in locked.suites.items()}
    return locked.changed(framework=pin, build=locked.build and adjusted(locked.build), suites=suites), {}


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
    planned.request.emit(Notice(f"Trying again on {last}.", record.id))
    recorded = read_recorded(str(planned.folder.record_file(record.id)), planned.machine.network)
    quiet = replace(planned.request, emit=lambda _: None)
    folder = RunFolder(planned.folder.path / "blame" / record.id)
    try:
        again = run_with_framework(quiet, recorded, good, folder, then_test=record.step == "test")
    except (CellError, InfrastructureError) as error:
        return f"It could not be tried on {last}: {error.problem}"
    if again.status in ("passed", "untested"):
        success = "passes" if again.status == "passed" else "builds and passes the audit"
        return f"The nightly is to blame: the same source {success} on {last}."
    cause = (again.cause or "").partition("\n")[0]
    if again.status == "failed" and again.step != "lock":
        otherwise = "" if again.cause == record.cause else f" There: {cause}"
        return f"The change is to blame: it also fails on {last}.{otherwise}"
    return f"It could not be tried on {last}: {cause}"
