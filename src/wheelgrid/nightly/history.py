"""The history of nights, and what each night changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from wheelgrid.records import CellRecord, FrameworkIdentity, Lock, Status
from wheelgrid.stored import Document, Value

MAX_NIGHTS = 400
HISTORY = "history.json"


class NightCell(Value):
    status: Status
    cause: str | None = None
    commit: str
    framework: FrameworkIdentity | None = None
    image: str | None = None
    # Versions by name, of the build and all suites.
    dependencies: dict[str, str] = {}


class Night(Value):
    started: datetime
    # Its run folder's name. Old ones are removed, and the night stays.
    run: str
    cells: dict[str, NightCell]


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

    def describe_changes(self) -> str:
        if self.changes is None:
            return "It has never been green."
        since = f"since it was last {'red' if self.kind == 'fixed' else 'green'}"
        return f"Changed {since}: {'; '.join(self.changes)}" if self.changes else f"Nothing changed {since}."


def read_history(folder: Path) -> History:
    return History.read(folder / HISTORY) if (folder / HISTORY).is_file() else History()


def night_cell(record: CellRecord, lock: Lock | None) -> NightCell:
    locked = lock.cells.get(record.id) if lock else None
    environments = filter(None, [locked.build, *locked.suites.values()] if locked else [])
    pins = [pin for group in (*(e.packages for e in environments), *record.dependencies.values()) for pin in group]
    versions = {pin.name: "/".join(sorted({p.version for p in pins if p.name == pin.name})) for pin in pins}
    return NightCell(
        status=record.status,
        cause=record.cause,
        commit=record.commit,
        framework=record.framework,
        image=record.image,
        dependencies=dict(sorted(versions.items())),
    )


def trends(nights: Sequence[Night]) -> Iterator[Trend]:
    """Of the last night. A night with no verdict on a cell, such as one with the index down, changes nothing."""
    for cell_id, now in nights[-1].cells.items():
        earlier = [(n.started, n.cells[cell_id]) for n in nights[:-1] if cell_id in n.cells]
        earlier = [(started, cell) for started, cell in earlier if cell.status in ("passed", "failed")]
        green = max((number for number, (_, cell) in enumerate(earlier) if cell.status == "passed"), default=-1)
        red = earlier[green + 1 :]
        since = red[0][0] if red else nights[-1].started
        if now.status == "failed":
            changes = what_changed(earlier[green][1], now) if green >= 0 else None
            yield Trend(cell_id, "still failing" if red else "newly failing", since, now.cause, changes)
        elif now.status == "passed" and red:
            yield Trend(cell_id, "fixed", since, None, what_changed(red[-1][1], now))


def what_changed(before: NightCell, after: NightCell) -> tuple[str, ...]:
    changes = []
    if before.commit != after.commit:
        changes.append(f"commit {before.commit[:10]} -> {after.commit[:10]}")
    if (old := before.framework) and (new := after.framework) and old.sha256 != new.sha256:
        step = f"{old.version} -> {new.version}" if old.version != new.version else f"{new.version}, with other bytes"
        changes.append(f"{new.name} {step}")
    if before.image != after.image:
        changes.append("image {} -> {}".format(*((c.image or "none").rpartition(":")[2][:12] for c in (before, after))))
    for name in sorted(before.dependencies.keys() | after.dependencies.keys()):
        versions = [cell.dependencies.get(name, "none") for cell in (before, after)]
        if versions[0] != versions[1]:
            changes.append(f"{name} {versions[0]} -> {versions[1]}")
    return tuple(changes)


def stale_cells(nights: Sequence[Night], now: datetime, max_age: timedelta) -> dict[str, int]:
    """Cells of the last night whose last pass or failure is too old, with its age in days."""
    stale = {}
    for cell_id in nights[-1].cells:
        seen = [night for night in nights if cell_id in night.cells]
        judged = [night for night in seen if night.cells[cell_id].status in ("passed", "failed")]
        age = now - (judged[-1] if judged else seen[0]).started
        if age > max_age:
            stale[cell_id] = age.days
    return stale
