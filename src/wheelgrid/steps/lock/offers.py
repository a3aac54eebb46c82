"""The framework's wheels that an index offers to one cell."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from wheelgrid.base.errors import CellError
from wheelgrid.machine.network import Network, as_url
from wheelgrid.model.frameworks import is_exact, read_specifier
from wheelgrid.model.records import Cell, Pin
from wheelgrid.packages.index import Link, Target

# A framework's platform tag is not held against it: there is no older wheel to fall back on.
ANY_GLIBC = "2.99"
_CUDA_LABEL = re.compile(r"(cu[0-9]{3}|cpu)(\..+)?")


def index_of(cell: Cell, checkout: Path, network: Network) -> str:
    named = cell.settings.framework.index
    return as_url(named, checkout) if named else network.default_index


def require_offers(links: Sequence[Link], cell: Cell, index: str) -> dict[Version, Pin]:
    """Those that fit the cell's own specifier. Raises where there is none."""
    framework = cell.settings.framework
    if not links:
        raise CellError(
            f"{index} has no wheel of {framework.package}.",
            "Check framework.index; no other index is ever asked for it.",
        )
    specifier = read_specifier(framework.version)
    if offers := wheels_for(links, cell, specifier):
        return offers
    raise CellError(
        f"{index} has no wheel of {framework.package}{specifier} for {cell.id}; "
        f"its highest version is {max(link.version for link in links)}.",
        "Exclude that cell, or give it another framework.version in an [[override]].",
    )


def wheels_for(links: Iterable[Link], cell: Cell, specifier: SpecifierSet) -> dict[Version, Pin]:
    """The best wheel of each version that fits a cell.

    PyTorch labels one release +cu129 on one index and +cu130 on the next, so the keys leave that label out.
    """
    ranks, cuda = Target(cell.python, cell.arch, ANY_GLIBC).tag_ranks(), cell.cuda
    exact = is_exact(specifier)
    fitting = []
    for link in links:
        label = _CUDA_LABEL.fullmatch(link.version.local or "")
        rank = link.rank(ranks)
        if rank is None or (link.yanked and not exact) or not specifier.contains(link.version, prereleases=True):
            continue
        if (label and label[1] not in (cuda, "cpu")) or not _supports(link, cell.python):
            continue
        version = Version(link.version.public) if label else link.version
        fitting.append(((bool(label and label[1] == cuda), -rank, link.build), version, link.pin))
    return {version: pin for _, version, pin in sorted(fitting, key=lambda item: item[0])}


def _supports(link: Link, python: str) -> bool:
    with suppress(InvalidSpecifier):
        return any(SpecifierSet(link.requires_python or "").contains(f"{python}.{patch}") for patch in (0, 99))
    return True
