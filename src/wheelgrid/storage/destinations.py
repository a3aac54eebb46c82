"""Where each cell's wheel goes, and which cells would meet there under one name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.publish import Publication
from wheelgrid.model.records import Cell, CellRecord, Plan
from wheelgrid.storage.urls import BucketUrl, parse_folder


@dataclass(frozen=True)
class Destination:
    cell_id: str
    to: BucketUrl
    latest: BucketUrl | None
    flat: bool
    latest_version: str | None
    per_commit: bool

    @property
    def roots(self) -> list[BucketUrl]:
        return [self.to, self.latest] if self.latest else [self.to]

    def folder_in(self, root: BucketUrl, wheel_name: str) -> BucketUrl:
        """Returns the folder that lists a wheel, under `to` or `latest`."""
        return root if self.flat else root / f"{project_of(wheel_name)}/"


def project_of(wheel_name: str) -> str:
    """Returns the normalized name of a wheel's project."""
    return canonicalize_name(wheel_name.split("-")[0])


def with_version(wheel_name: str, version: str) -> str:
    """Returns the wheel's file name with another version, and with no build tag."""
    parts = wheel_name.split("-")
    return "-".join([parts[0], version, *parts[-3:]])


def find_destinations(publications: Sequence[Publication], environ: Mapping[str, str]) -> list[Destination]:
    """Returns a destination for each cell of each entry, after checking that they fit together."""
    destinations = []
    for publication in publications:
        entry = publication.entry
        for cell_id, text in publication.to.items():
            to = parse_folder(text, entry.endpoint, environ, entry.credentials)
            alias = publication.latest.get(cell_id)
            latest = parse_folder(alias, entry.endpoint, environ, entry.credentials) if alias else None
            if latest and latest.location != to.location:
                raise ConfigError(
                    f"The alias {latest} links to the wheels in {to}, so it must be in the same bucket.",
                    "Change `latest` in the [[publish]] entry.",
                )
            destinations.append(
                Destination(cell_id, to, latest, entry.layout == "flat", entry.latest_version, "{commit}" in entry.to)
            )
    _check_one_use_each(destinations)
    return destinations


def _check_one_use_each(destinations: list[Destination]) -> None:
    uses: dict[BucketUrl, tuple[bool, bool]] = {}
    for destination in destinations:
        for position, root in enumerate(destination.roots):
            use = (position > 0, destination.flat)
            if uses.setdefault(root, use) != use:
                raise ConfigError(
                    f"{root} is both `to` and `latest`, or has two layouts; its pages can serve only one.",
                    "Give each a folder of its own.",
                )


def foreseen_collisions(plan: Plan, destinations: Sequence[Destination]) -> Iterator[str]:
    """Yields a message for each two cells whose wheels are bound to get the same URL."""
    cells = {cell.id: cell for cell in plan.cells}
    first: dict[object, str] = {}
    for destination in destinations:
        if cell := cells.get(destination.cell_id):
            for root in destination.roots:
                other = first.setdefault((root, _what_names_the_wheel(cell)), cell.id)
                if other != cell.id:
                    yield f"{other} and {cell.id} would put wheels of one name into {root}."


def _what_names_the_wheel(cell: Cell) -> object:
    """The tags, and each setting through which a matrix can give a package another name or version."""
    package, build = cell.settings.package, cell.settings.build
    return (
        (cell.python, cell.arch),
        re.sub(r"[-_.]+", ".", package.local_version or "").lower(),
        (package.path, package.setup_script, package.version_command),
        (build.command, build.before, frozenset(build.env.items()), frozenset(build.config_settings.items())),
    )


def collisions(records: Mapping[str, CellRecord], destinations: Sequence[Destination]) -> Iterator[str]:
    """Yields a message for each two cells whose wheels differ and would get the same URL."""
    first: dict[tuple[BucketUrl, str], tuple[str, str]] = {}
    for destination in destinations:
        record = records.get(destination.cell_id)
        if record and (wheel := record.wheel):
            places = [(root, wheel.name) for root in destination.roots]
            if destination.latest and destination.latest_version:
                places.append((destination.latest, with_version(wheel.name, destination.latest_version)))
            for root, name in places:
                other, sha256 = first.setdefault((root, name), (record.id, wheel.sha256))
                if sha256 != wheel.sha256:
                    yield f"{other} and {record.id} made different wheels named {name} for {root}."
