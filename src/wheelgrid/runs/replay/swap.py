"""Running a recorded cell with another framework wheel, and all else held fixed."""

from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelgrid.environment.context import Options
from wheelgrid.model.records import CellLock, CellRecord, Environment, Pin
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.model.wheelfile import Metadata
from wheelgrid.packages.download import inspect
from wheelgrid.packages.resolve import STAND_IN, Needs, resolve
from wheelgrid.runs.replay.recorded import Recorded, replaying_machine, run_recorded
from wheelgrid.runs.request import Request
from wheelgrid.source.git import find_checkout


def run_with_framework(
    request: Request, recorded: Recorded, pin: Pin, folder: RunFolder, *, then_test: bool
) -> CellRecord:
    """Runs a recorded cell against another framework wheel, and returns the new record."""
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
    checkout = find_checkout(request.source)

    def adjusted(environment: Environment, more: tuple[Pin, ...] = ()) -> Environment:
        wheels = (pin for pin in (*environment.packages, *more) if not pin.source)
        kept = {pin.name if pin.name in freed else f"{pin.name}=={pin.version}" for pin in wheels}
        sources = [pin for pin in environment.packages if pin.source]
        needs = Needs.of(settings, checkout, environment.glibc, kept, new)
        pins = resolve(machine, replace(needs, fixed=tuple(Metadata(pin.name, pin.version, ()) for pin in sources)))
        return environment.changed(packages=(*(pin for pin in pins if pin.url != STAND_IN), *sources))

    suites = {name: adjusted(suite, record.dependencies.get(name, ())) for name, suite in locked.suites.items()}
    return locked.changed(framework=pin, build=locked.build and adjusted(locked.build), suites=suites), {}
