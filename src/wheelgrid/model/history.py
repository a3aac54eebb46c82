"""The history of nights, and what each night changed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from wheelgrid.base.words import listing
from wheelgrid.model.records import CellRecord, FrameworkIdentity, Lock, Status
from wheelgrid.model.stored import Document, Value

MAX_NIGHTS = 400
HISTORY = "history.json"


class NightCell(Value):
    status: Status
    cause: str | None = None
    commit: str
    patch_sha256: str | None = None
    framework: FrameworkIdentity | None = None
    image: str | None = None
    # Versions by name, of the build and all suites.
    dependencies: dict[str, str] = {}
    # False where the cell stopped before its wheel's own dependencies were known.
    all_dependencies: bool = True
    # The name and digest of a published wheel that was tested in place of a build.
    published: str | None = None
    # What the last good framework said of a failure, if it was asked.
    blame: str | None = None
    # The wheel's, in bytes.
    size: int | None = None
    # A sentence on whether any kernel differs from the last good night's.
    kernels: str | None = None


class Night(Value):
    started: AwareDatetime
    # Its run folder's name. Old ones are removed, and the night stays.
    run: str
    cells: dict[str, NightCell]
    warnings: tuple[str, ...] = ()


class History(Document):
    nights: tuple[Night, ...] = ()


@dataclass(frozen=True)
class Trend:
    cell: str
    kind: Literal["newly failing", "still failing", "fixed"]
    # The first of the red nights in a row.
    since: datetime
    cause: str | None
    # Against the last green night; for a fixed cell, against the last red one. None if there is none.
    changes: tuple[str, ...] | None
    # For a failing cell: whether any kernel changed, which tells where to look.
    kernels: str | None = None

    def describe_changes(self) -> str:
        """A sentence on what has changed since the cell last had the other verdict."""
        if self.changes is None:
            return "It has never been green."
        since = f"since it was last {'red' if self.kind == 'fixed' else 'green'}"
        return f"Changed {since}: {'; '.join(self.changes)}" if self.changes else f"Nothing changed {since}."


def read_history(folder: Path) -> History:
    """The history in a folder; empty where there is none."""
    return History.read(folder / HISTORY) if (folder / HISTORY).is_file() else History()


def night_cell(record: CellRecord, lock: Lock | None, blame: str | None = None) -> NightCell:
    """What the history keeps of a cell's record."""
    locked = lock.cells.get(record.id) if lock else None
    environments = [*filter(None, [locked.build, *locked.suites.values()] if locked else [])]
    pins = [pin for group in (*(e.packages for e in environments), *record.dependencies.values()) for pin in group]
    versions = {pin.name: "/".join(sorted({p.version for p in pins if p.name == pin.name})) for pin in pins}
    # The record's own image is an engine's id after a good build, and the locked name after a bad one.
    images = dict.fromkeys(e.image for e in environments if e.image and record.runtime == "docker")
    wheel = record.wheel
    return NightCell(
        status=record.status,
        cause=record.cause,
        commit=record.commit,
        patch_sha256=record.source.patch_sha256,
        framework=record.framework,
        image=" ".join(images) or None,
        dependencies=dict(sorted(versions.items())),
        all_dependencies=bool(record.dependencies),
        published=f"{wheel.name} ({wheel.sha256[:10]})" if wheel and wheel.key is None else None,
        blame=blame,
        size=record.audit.size if record.audit else None,
        kernels=_about_kernels(record),
    )


def _about_kernels(record: CellRecord) -> str | None:
    if not (found := record.audit.comparison if record.audit else None):
        why = record.audit.why_no_comparison if record.audit else "there is no audited wheel"
        return f"The kernels were not compared: {why}." if why and record.settings.cuda != "cpu" else None
    if found.groups:
        names = listing(dict.fromkeys(group.template for group in found.groups), 3)
        return f"Since the last good night, {found.of_kernels}: {names}."
    return "No kernel changed since the last good night, so look outside the GPU code." if found.new.kernels else None


def trends(nights: Sequence[Night]) -> Iterator[Trend]:
    """The cells that are failing or were fixed on the last night. A night with no verdict changes nothing."""
    for cell_id, now in nights[-1].cells.items():
        earlier = [(n.started, n.cells[cell_id]) for n in nights[:-1] if cell_id in n.cells]
        earlier = [(started, cell) for started, cell in earlier if cell.status in ("passed", "failed")]
        green = max((number for number, (_, cell) in enumerate(earlier) if cell.status == "passed"), default=-1)
        red = earlier[green + 1 :]
        since = red[0][0] if red else nights[-1].started
        if now.status == "failed":
            changes = what_changed(earlier[green][1], now) if green >= 0 else None
            yield Trend(cell_id, "still failing" if red else "newly failing", since, now.cause, changes, now.kernels)
        elif now.status == "passed" and red:
            yield Trend(cell_id, "fixed", since, None, what_changed(red[-1][1], now))


def what_changed(before: NightCell, after: NightCell) -> tuple[str, ...]:
    """A phrase for each input that differs between two nights."""
    changes = []
    if before.commit != after.commit:
        changes.append(f"commit {before.commit[:10]} -> {after.commit[:10]}")
    if before.patch_sha256 != after.patch_sha256:
        changes.append("uncommitted changes")
    if before.published and after.published and before.published != after.published:
        changes.append(f"published wheel {before.published} -> {after.published}")
    if (old := before.framework) and (new := after.framework) and old.sha256 != new.sha256:
        step = f"{old.version} -> {new.version}" if old.version != new.version else f"{new.version}, with other bytes"
        changes.append(f"{new.name} {step}")
    if before.image and after.image and before.image != after.image:
        changes.append(f"image {_short(before.image)} -> {_short(after.image)}")
    for name in sorted(before.dependencies.keys() | after.dependencies.keys()):
        versions = [cell.dependencies.get(name, "none" if cell.all_dependencies else None) for cell in (before, after)]
        if all(versions) and versions[0] != versions[1]:
            changes.append(f"{name} {versions[0]} -> {versions[1]}")
    return tuple(changes)


def _short(images: str) -> str:
    return "/".join(image.rpartition(":")[2][:12] for image in images.split())


def stale_cells(nights: Sequence[Night], cells: Iterable[str], now: datetime, max_age: timedelta) -> dict[str, int]:
    """The cells whose last pass or failure is too old, with its age in days; none that was never tried."""
    stale = {}
    for cell_id in cells:
        tried = [night for night in nights if cell_id in night.cells and night.cells[cell_id].status != "skipped"]
        judged = [night for night in tried if night.cells[cell_id].status in ("passed", "failed")]
        if tried and (age := now - (judged[-1] if judged else tried[0]).started) > max_age:
            stale[cell_id] = age.days
    return stale
