"""A record with its lock and patch, and the one-cell run that they make."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from wheelgrid import flow
from wheelgrid.config.matrix import AXES
from wheelgrid.errors import ConfigError
from wheelgrid.event import Event
from wheelgrid.files import write_atomically
from wheelgrid.network import Network
from wheelgrid.records import Cell, CellRecord, Lock, Plan, Source
from wheelgrid.request import Planned, Request
from wheelgrid.run import Options
from wheelgrid.runfolder import PATCH, RECORD, RunFolder
from wheelgrid.source.git import find_checkout

_PUBLISHED_RECORD = ".cell.json"


@dataclass(frozen=True, repr=False)
class Recorded:
    record: CellRecord
    lock_bytes: bytes
    source: Source
    patch: bytes
    # The recorded wheel, where it lies beside the record.
    wheel: Path | None = None

    @property
    def lock(self) -> Lock:
        return Lock.from_json(self.lock_bytes.decode(errors="replace"), "the record's lock")


def read_recorded(place: str, network: Network) -> Recorded:
    """From a run folder's cell.json or the cell's folder, or from the path or address of a published wheel."""
    if place.endswith(".whl"):
        place += _PUBLISHED_RECORD
    if place.startswith(("http://", "https://")):
        record = CellRecord.from_json(_download(network, place).decode(errors="replace"), place)
        locks = [_download(network, place.removesuffix(_PUBLISHED_RECORD) + ".lock.json")]
        return Recorded(record, _matching_lock(record, locks, place), record.source, b"")
    path = Path(place, RECORD) if Path(place).is_dir() else Path(place)
    record = CellRecord.read(path)
    folder = path.resolve().parent
    beside = folder / path.name.replace(_PUBLISHED_RECORD, ".lock.json")
    locks = [p.read_bytes() for p in (folder.parent.parent / "lock.json", folder / "lock.json", beside) if p.is_file()]
    patch = next((p.read_bytes() for p in (folder / PATCH, folder.parent.parent / PATCH) if p.is_file()), b"")
    wheel = folder / record.wheel.name if record.wheel and (folder / record.wheel.name).is_file() else None
    return Recorded(record, _matching_lock(record, locks, place), record.source, patch, wheel)


def _download(network: Network, url: str) -> bytes:
    response = network.get(url)
    if response is None:
        raise ConfigError(f"{url} does not exist.", "Give the address of a wheel that wheelgrid published.")
    with response:
        return response.content


def _matching_lock(record: CellRecord, candidates: list[bytes], place: str) -> bytes:
    if record.lock_sha256 is None or record.status == "skipped":
        raise ConfigError(f"{record.id} never got as far as a build, so there is nothing to replay.", "Run it anew.")
    for content in candidates:
        if hashlib.sha256(content).hexdigest() == record.lock_sha256:
            return content
    raise ConfigError(
        f"The lock of {place} (SHA-256 {record.lock_sha256[:12]}...) is missing or altered.",
        "Keep the run folder whole, or put its lock.json beside the record.",
    )


def run_recorded(request: Request, recorded: Recorded, folder: RunFolder, options: Options) -> flow.Outcome:
    """Always as a local run with nothing to publish to, whatever made the record."""
    record, settings = recorded.record, recorded.record.settings
    if record.id not in recorded.lock.cells:
        raise ConfigError(f"The lock does not cover {record.id}.", "Check that the record was not edited.")
    if record.event == "push":
        suites = {name: suite.changed(optional=False) for name, suite in settings.test.suites.items()}
        settings = settings.changed(test=settings.test.changed(suites=suites))
    axes = {axis: getattr(settings, axis) for axis in AXES}
    cell = Cell(id=record.id, settings=settings, suites_left_out=record.suites_left_out, **axes)
    plan = Plan(
        event="local",
        commit=recorded.source.commit,
        source=recorded.source,
        branch=record.branch,
        matrix_file="",
        cells=(cell,),
        selected=(cell.id,),
    )
    checkout = find_checkout(request.source)
    folder.keep_out_of_git()
    plan.write(folder.plan_file)
    write_atomically(folder.lock_file, recorded.lock_bytes)
    if recorded.patch:
        write_atomically(folder.patch_file, recorded.patch)
    request = replace(request, runtime=request.runtime or record.runtime or "docker", lock=None, executor="local")
    planned = Planned(request, folder, plan, plan.selected, checkout, Event("local"), request.machine("local"))
    tested = record.status != "untested" or record.step == "test" or bool(options.only_tests or options.shell)
    return flow.build(planned, then_test=tested, options=options)
