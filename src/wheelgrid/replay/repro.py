"""Replaying a cell, and saying how the replay compares with its record."""

from dataclasses import dataclass, replace

from wheelgrid import flow
from wheelgrid.build.compare import differences
from wheelgrid.errors import ConfigError
from wheelgrid.progress import Notice
from wheelgrid.records import CellRecord
from wheelgrid.replay.recorded import Recorded, read_recorded, run_recorded
from wheelgrid.request import Request, new_run_folder, snapshot_for
from wheelgrid.run import Options
from wheelgrid.source.git import find_checkout


@dataclass(frozen=True, repr=False)
class Replay:
    outcome: flow.Outcome
    recorded: CellRecord
    same_outcome: bool
    # None unless both made a wheel.
    same_bytes: bool | None
    differences: tuple[str, ...]


def replay(request: Request, place: str, *, worktree: bool, shell: bool, tests: tuple[str, ...]) -> Replay:
    recorded = read_recorded(place, request.machine("local").network)
    record, checkout = recorded.record, find_checkout(request.source)
    # WHEELGRID_RUN may well name the very run that is being replayed.
    folder = request.named_folder() if request.run_dir else new_run_folder(request.environ, checkout)
    if not folder or folder.plan_file.exists():
        raise ConfigError(f"{request.run_dir} already holds a run.", "Give the replay a new --run-dir.")
    if record.wheel and record.wheel.key is None:
        raise ConfigError(
            f"{record.id} tested a wheel that was built elsewhere.",
            f"Test it again with: wheelgrid test --wheel {record.wheel.name} --cell {record.id} --lock lock.json",
        )
    if worktree:
        snapshot = snapshot_for(request, checkout, folder)
        recorded = replace(recorded, source=snapshot.source, patch=snapshot.patch)
    if request.runtime and request.runtime != record.runtime:
        request.emit(Notice(f"The record ran on {record.runtime}, so other bytes are to be expected.", warning=True))
    options = Options(
        # A faithful replay trusts no cache; the others are for trying things, where speed matters more.
        reuse=request.reuse and (worktree or shell),
        reuse_wheels=shell,
        only_tests=tests,
        shell=("test" if record.step == "test" or tests else "build") if shell else None,
        source_date_epoch=None if worktree or not record.wheel else record.wheel.source_date_epoch,
        dependencies={} if worktree else record.dependencies,
    )
    outcome = run_recorded(request, _with_framework_digest(recorded), folder, options)
    (again,) = outcome.records
    same_bytes = again.wheel.sha256 == record.wheel.sha256 if again.wheel and record.wheel else None
    differing = differences(recorded.wheel, folder.wheel_file(again)) if same_bytes is False and recorded.wheel else []
    same_outcome = (again.status, again.step) == (record.status, record.step) and _is_same_cause(record, again, tests)
    return Replay(outcome, record, same_outcome, same_bytes, tuple(differing))


def _is_same_cause(record: CellRecord, again: CellRecord, tests: tuple[str, ...]) -> bool:
    """A test's message may hold an address or a random number, so failed tests are compared by name."""
    before, now = ({name for suite in r.suites.values() for name in suite.failed_tests} for r in (record, again))
    if before or now:
        return now <= before if tests else now == before
    return record.cause == again.cause


def _with_framework_digest(recorded: Recorded) -> Recorded:
    """Where the lock left the framework's digest open, the record has the bytes that the cell saw."""
    lock, record = recorded.lock, recorded.record
    locked = lock.cells.get(record.id)
    if not locked or not locked.framework or locked.framework.sha256 or not record.framework:
        return recorded
    locked = locked.changed(framework=locked.framework.changed(sha256=record.framework.sha256))
    return replace(recorded, lock_bytes=lock.changed(cells={**lock.cells, record.id: locked}).to_json().encode())
