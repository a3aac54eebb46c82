"""Finding the first framework nightly on which a cell fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from packaging.version import InvalidVersion, Version

from wheelgrid.cache.store import cache_root
from wheelgrid.config.matrix import AXES
from wheelgrid.errors import CellError, ConfigError, InfrastructureError, suggest
from wheelgrid.files import sha256_of_value
from wheelgrid.frameworks import read_specifier
from wheelgrid.lock.choose import date_in, uploaded_at
from wheelgrid.lock.step import offered_wheels
from wheelgrid.machine import Machine
from wheelgrid.progress import Notice
from wheelgrid.records import Cell, CellRecord, Pin
from wheelgrid.replay.recorded import Recorded, read_recorded
from wheelgrid.replay.swap import run_with_framework
from wheelgrid.request import Request
from wheelgrid.runfolder import RunFolder
from wheelgrid.source.git import find_checkout
from wheelgrid.stored import Value


class Bisection(Value):
    last_good: str
    first_bad: str
    # Nightlies between the two that could not be tried; any of them may be the real first.
    untried: tuple[str, ...]
    # GOOD..BAD in the framework's repository, where its wheels name their commits.
    commits: str | None
    cause: str | None
    record: str
    builds: int


@dataclass(frozen=True)
class Boundary:
    last_good: int
    first_bad: int


def find_boundary(count: int, is_bad: Callable[[int], bool | None]) -> Boundary:
    """Item 0 is good and the last is bad. `is_bad` gives None for an item that cannot be tried."""
    good, bad = 0, count - 1
    untriable: set[int] = set()
    while between := [number for number in range(good + 1, bad) if number not in untriable]:
        middle = between[len(between) // 2]
        match is_bad(middle):
            case None:
                untriable.add(middle)
            case True:
                bad = middle
            case False:
                good = middle
    return Boundary(good, bad)


def bisect(request: Request, place: str, good: str) -> Bisection:
    machine = request.machine("local")
    recorded = read_recorded(place, machine.network)
    pins = _nightlies(recorded, good, find_checkout(request.source), machine)
    # The same question gets the same folder, so an interrupted search goes on where it stopped.
    question = sha256_of_value([recorded.record.id, recorded.record.lock_sha256, recorded.source.model_dump()])
    home = request.run_dir or cache_root(request.environ) / "runs" / "bisect"
    probes = _Probes(request, recorded, home.absolute() / question[:16])
    for pin, expected, advice in (
        (pins[-1], True, "The failure may be flaky; see whether `wheelgrid repro` shows it."),
        (pins[0], False, "Give an earlier --good, or look at your own changes."),
    ):
        verdict = probes.is_bad(pin)
        if verdict is None:
            raise InfrastructureError(f"{pin.version} could not be tried, so the search has no end to hold on to.")
        if verdict != expected:
            raise CellError(
                f"The cell {'fails' if verdict else 'passes'} on {pin.version}, so there is no break to find.",
                advice,
            )
    boundary = find_boundary(len(pins), lambda number: probes.is_bad(pins[number]))
    last_good, first_bad = pins[boundary.last_good], pins[boundary.first_bad]
    ends = [probes.records[pin.version] for pin in (last_good, first_bad)]
    commits = [record.framework and record.framework.commit for record in ends]
    return Bisection(
        last_good=last_good.version,
        first_bad=first_bad.version,
        untried=tuple(pin.version for pin in pins[boundary.last_good + 1 : boundary.first_bad]),
        commits=f"{commits[0]}..{commits[1]}" if all(commits) else None,
        cause=ends[1].cause,
        record=str(probes.folder_of(first_bad).record_file(recorded.record.id)),
        builds=probes.builds,
    )


class _Probes:
    def __init__(self, request: Request, recorded: Recorded, home: Path) -> None:
        self._request, self._recorded, self._home = request, recorded, home
        self.records: dict[str, CellRecord] = {}
        self.builds = 0

    def folder_of(self, pin: Pin) -> RunFolder:
        return RunFolder(self._home / f"{pin.version}-{(pin.sha256 or '')[:8]}".rstrip("-"))

    def is_bad(self, pin: Pin) -> bool | None:
        folder, emit = self.folder_of(pin), self._request.emit
        record = folder.read_record(self._recorded.record.id)
        known = record and record.status in ("passed", "failed", self._recorded.record.status) and record.step != "lock"
        try:
            if not record or not known:
                self.builds += 1
                record = run_with_framework(self._request, self._recorded, pin, folder)
        except (CellError, InfrastructureError) as error:
            emit(Notice(f"{pin.version}: stepped over. {error.problem}"))
            return None
        if record.status == "error" or record.step == "lock":
            emit(Notice(f"{pin.version}: stepped over. {record.cause}"))
            return None
        self.records[pin.version] = record
        emit(
            Notice(
                f"{pin.version}: {'bad' if record.status == 'failed' else 'good'}{', as found before' * bool(known)}"
            )
        )
        return record.status == "failed"


def _nightlies(recorded: Recorded, good: str, checkout: Path, machine: Machine) -> Sequence[Pin]:
    """From the good one to the recorded one, oldest first."""
    record, settings = recorded.record, recorded.record.settings
    bad = recorded.lock.cells[record.id].framework
    if record.status != "failed" or not bad or settings.framework.url:
        problem = "did not fail" if record.status != "failed" else "has no framework index to search"
        raise ConfigError(f"{record.id} {problem}.", "Give the record of a cell that failed on an index's nightly.")
    try:
        wanted = Version(good)
    except InvalidVersion:
        raise ConfigError(f"--good {good} is not a version.", "Write it as the index does.") from None
    cell = Cell(id=record.id, settings=settings, **{axis: getattr(settings, axis) for axis in AXES})
    # Another flavor's builds may share the index, unless the specifier is too narrow to hold the good one.
    specifier = settings.framework.version if read_specifier(settings.framework.version).contains(wanted, True) else ""
    offered = {pin.version: pin for pin in offered_wheels(cell, checkout, machine, specifier).values()}
    pins = _by_time([*{**offered, bad.version: bad}.values()], machine)
    starts = [n for n, pin in enumerate(pins) if wanted in (Version(pin.version), Version(Version(pin.version).public))]
    if not starts:
        raise ConfigError(f"The index has no {bad.name} {good} for {record.id}.", suggest(good, offered))
    if starts[0] >= pins.index(bad):
        raise ConfigError(f"{good} is not older than the failing {bad.version}.", "Give an earlier --good.")
    return pins[starts[0] : pins.index(bad) + 1]


def _by_time(pins: list[Pin], machine: Machine) -> list[Pin]:
    # A folder's file times only say when the files were copied there.
    if all(pin.uploaded and not pin.url.startswith("file:") for pin in pins):
        return sorted(pins, key=lambda pin: (uploaded_at(pin, machine.network), Version(pin.version)))
    publics = [Version(pin.version).public for pin in pins]
    dated = all(date_in(pin.version) for pin in pins)

    def moment(pin: Pin) -> tuple[date | None, Version, datetime, Version]:
        public = Version(pin.version).public
        within_day = uploaded_at(pin, machine.network) if publics.count(public) > 1 else None
        day = date_in(pin.version) if dated else date.min
        return day, Version(public), within_day or datetime.min.replace(tzinfo=UTC), Version(pin.version)

    return sorted(pins, key=moment)
