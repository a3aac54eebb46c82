"""Finding the first framework nightly on which a cell fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from packaging.version import InvalidVersion, Version

from wheelgrid.base.errors import CellError, ConfigError, InfrastructureError, suggest
from wheelgrid.base.files import sha256_of_value
from wheelgrid.machine.cache.store import cache_root
from wheelgrid.machine.host import Machine
from wheelgrid.machine.progress import Notice
from wheelgrid.model.frameworks import read_specifier
from wheelgrid.model.records import CellRecord, Pin
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.model.stored import Value
from wheelgrid.packages.index import list_wheels
from wheelgrid.runs.replay.recorded import Recorded, read_recorded, replaying_machine
from wheelgrid.runs.replay.swap import run_with_framework
from wheelgrid.runs.request import Request
from wheelgrid.source.git import find_checkout
from wheelgrid.steps.lock.choose import date_in, uploaded_at
from wheelgrid.steps.lock.offers import index_of, wheels_for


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
    """Searches the nightlies between `good` and the record's own for the first on which the cell fails."""
    machine = replaying_machine(request)
    recorded = read_recorded(place, machine.network)
    pins = _nightlies(recorded, good, find_checkout(request.source), machine)
    # The same question gets the same folder, so an interrupted search goes on where it stopped.
    asked = recorded.record.model_dump(mode="json", include={"id", "step", "lock_sha256", "source", "settings"})
    wheel = recorded.record.wheel if recorded.built_elsewhere else None
    question = sha256_of_value([asked, wheel and wheel.sha256, request.runtime or recorded.record.runtime])
    home = request.run_dir or cache_root(request.environ) / "runs" / "bisect"
    probes = _Probes(request, recorded, home.absolute() / question[:16])
    _verify_ends(probes, pins[0], pins[-1])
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
        # A failed build is searched for by building alone, which needs no GPU.
        self._then_test = recorded.record.step == "test"
        self.records: dict[str, CellRecord] = {}
        self.builds = 0

    def folder_of(self, pin: Pin) -> RunFolder:
        return RunFolder(self._home / f"{pin.version}-{(pin.sha256 or '')[:8]}".rstrip("-"))

    def is_bad(self, pin: Pin) -> bool | None:
        folder, emit = self.folder_of(pin), self._request.emit
        record = folder.read_record(self._recorded.record.id) if self._request.reuse else None
        known = record is not None and self._is_verdict(record)
        try:
            if not record or not known:
                record = run_with_framework(self._request, self._recorded, pin, folder, then_test=self._then_test)
                self.builds += 1
        except (CellError, InfrastructureError) as error:
            emit(Notice(f"{pin.version}: stepped over. {error.problem}"))
            return None
        if not self._is_verdict(record):
            emit(Notice(f"{pin.version}: stepped over. {record.cause or record.reason}"))
            return None
        self.records[pin.version] = record
        bad = record.status == "failed"
        emit(Notice(f"{pin.version}: {'bad' if bad else 'good'}{', as found before' * known}"))
        return bad

    def _is_verdict(self, record: CellRecord) -> bool:
        tested = (self._then_test or self._recorded.built_elsewhere) and not self._recorded.record.import_only
        good = "passed" if tested else "untested"
        return record.status in (good, "failed") and record.step != "lock"


def _verify_ends(probes: _Probes, good: Pin, bad: Pin) -> None:
    for pin in (bad, good):
        verdict = probes.is_bad(pin)
        if verdict is None:
            raise InfrastructureError(
                f"{pin.version} could not be tried, so the search has no end to hold on to.",
                "Mend what is named above, then give the same command again.",
            )
        if verdict and pin is good:
            cause = (probes.records[pin.version].cause or "").partition("\n")[0]
            raise CellError(
                f"The cell fails on {pin.version} too, so there is no break to find: {cause}",
                "Give an earlier --good, or look at your own changes.",
            )
        if not verdict and pin is bad:
            raise CellError(
                f"The cell passes on {pin.version}, so there is no break to find.",
                "The failure may be flaky; --no-cache runs it again.",
            )


def _nightlies(recorded: Recorded, good: str, checkout: Path, machine: Machine) -> Sequence[Pin]:
    """From the good one to the recorded one, oldest first."""
    record, settings = recorded.record, recorded.record.settings
    bad = recorded.lock.cells[record.id].framework
    failed = record.status == "failed" and record.step != "lock"
    if not failed or not bad or settings.framework.url:
        problem = "has no framework index to search" if failed else "did not fail in its build, audit or tests"
        raise ConfigError(f"{record.id} {problem}.", "Give the record of a cell that failed on an index's nightly.")
    try:
        wanted = Version(good)
    except InvalidVersion:
        raise ConfigError(f"--good {good} is not a version.", "Write it as the index does.") from None
    # Another flavor's builds may share the index, unless the specifier is too narrow to hold the good one.
    specifier = settings.framework.version if read_specifier(settings.framework.version).contains(wanted, True) else ""
    links = list_wheels(machine.network, index_of(recorded.cell, checkout, machine.network), bad.name)
    offered = {pin.version: pin for pin in wheels_for(links, recorded.cell, read_specifier(specifier)).values()}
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
