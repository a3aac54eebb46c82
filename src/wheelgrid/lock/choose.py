"""Choosing one framework version for all the cells that share a specifier."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from email.utils import parsedate_to_datetime

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from wheelgrid.errors import CellError
from wheelgrid.lock.index import Link, Target
from wheelgrid.network import Network
from wheelgrid.records import Pin

_CUDA_LABEL = re.compile(r"(cu[0-9]{3}|cpu)(\..+)?")
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Choice:
    pins: dict[str, Pin]
    note: str | None = None


def wheels_for(links: Iterable[Link], target: Target, cuda: str, specifier: SpecifierSet) -> dict[Version, Pin]:
    """The best wheel of each version that fits a cell.

    PyTorch labels one release +cu129 on one index and +cu130 on the next, so the keys leave that label out.
    """
    ranks = target.tag_ranks()
    exact = any(clause.operator in ("==", "===") and "*" not in clause.version for clause in specifier)
    fitting = []
    for link in links:
        label = _CUDA_LABEL.fullmatch(link.version.local or "")
        rank = link.rank(ranks)
        if rank is None or (link.yanked and not exact) or not specifier.contains(link.version, prereleases=True):
            continue
        if (label and label[1] not in (cuda, "cpu")) or not _supports(link, target.python):
            continue
        version = Version(link.version.public) if label else link.version
        fitting.append(((bool(label and label[1] == cuda), -rank, link.build), version, link.pin))
    return {version: pin for _, version, pin in sorted(fitting, key=lambda item: item[0])}


def _supports(link: Link, python: str) -> bool:
    with suppress(InvalidSpecifier):
        return any(SpecifierSet(link.requires_python or "").contains(f"{python}.{patch}") for patch in (0, 99))
    return True


def choose_newest(
    offers: Mapping[str, Mapping[Version, Pin]], wanted: str, network: Network, *, releases_first: bool
) -> Choice:
    """`offers` holds each cell's wheels by version; `wanted` names the package and specifier, for messages."""
    common = set.intersection(*(set(offer) for offer in offers.values()))
    if not common:
        newest = {cell: max(offer) for cell, offer in offers.items()}
        ahead, behind = max(newest, key=newest.__getitem__), min(newest, key=newest.__getitem__)
        raise CellError(
            f"No one version of {wanted} has a wheel for every cell: "
            f"{ahead} goes up to {newest[ahead]}, {behind} up to {newest[behind]}.",
            "Give the cells that lag a framework.version of their own, in an [[override]].",
        )
    if releases_first:
        common = {version for version in common if not version.is_prerelease} or common
    highest = Version(max(common).public)
    tied = [version for version in common if Version(version.public) == highest]
    sample = next(iter(offers.values()))
    # The label after '+' is a commit, whose order says nothing about time.
    chosen = max(tied, key=lambda v: (len(tied) > 1 and (uploaded_at(sample[v], network) or _LONG_AGO), v))
    pins = {cell: offer[chosen] for cell, offer in offers.items()}
    return Choice(pins, _why_not_newer(offers, chosen, wanted, releases_first))


def _why_not_newer(
    offers: Mapping[str, Mapping[Version, Pin]], chosen: Version, wanted: str, releases_first: bool
) -> str | None:
    versions = {v for offer in offers.values() for v in offer if not (releases_first and v.is_prerelease)}
    newest = max(versions | {chosen})
    lagging = [cell for cell, offer in offers.items() if newest not in offer]
    if newest.public != chosen.public and lagging:
        more = f" and {len(lagging) - 3} more" if len(lagging) > 3 else ""
        return f"{wanted} is held back at {chosen}: {newest} has no wheel for {', '.join(lagging[:3])}{more}."
    latest = max(versions | {chosen}, key=lambda version: (date_in(str(version)) or date.min, version))
    if (built := date_in(str(chosen))) and built < (date_in(str(latest)) or built):
        return f"{wanted}: {chosen} is the highest version, but {latest} was built later; framework.version picks."
    return None


def date_in(version: str) -> date | None:
    """The day that a nightly's version names."""
    if match := re.search(r"(?:dev|post)(20[0-9]{6})", version):
        with suppress(ValueError):
            return date.fromisoformat(match[1])
    return None


def uploaded_at(pin: Pin, network: Network) -> datetime | None:
    """What the index says, or else what the file's server says."""
    moment = pin.uploaded
    if not moment and pin.url.startswith("http") and (response := network.get(pin.url)):
        with response, suppress(KeyError, ValueError):
            moment = parsedate_to_datetime(response.headers["Last-Modified"])
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=UTC))
