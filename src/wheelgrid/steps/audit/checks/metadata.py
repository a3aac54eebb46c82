"""The wheel's file name, metadata and RECORD against each other and against its files."""

from collections.abc import Iterator

from packaging.tags import parse_tag
from packaging.utils import canonicalize_name, canonicalize_version

from wheelgrid.base.words import listing
from wheelgrid.model.findings import Finding, finding
from wheelgrid.steps.audit.readers.contents import HASHES, Contents


def check_metadata(wheel: Contents) -> Iterator[Finding]:
    """Yields a finding for each disagreement, and each stray file."""
    yield from _check_identity(wheel)
    yield from _check_record(wheel)
    for member in wheel.hashes:
        importable = member.endswith((".py", ".pyi", ".pth")) or member in wheel.libraries
        if "/" not in member and not importable:
            yield finding("stray-file", f"{member} would be installed at the top of site-packages.", member)


def _check_identity(wheel: Contents) -> Iterator[Finding]:
    folder_name, _, folder_version = wheel.dist_info.removesuffix(".dist-info").rpartition("-")
    for source, name, version in (
        ("METADATA", wheel.declared_name, wheel.declared_version),
        ("the .dist-info folder", folder_name, folder_version),
    ):
        if canonicalize_name(name) != wheel.name:
            yield finding("name-mismatch", f"The file name says {wheel.name}, but {source} says '{name}'.")
        if canonicalize_version(version[:1000]) != canonicalize_version(wheel.version):
            message = f"The file name says version {wheel.version}, but {source} says '{version}'."
            yield finding("version-mismatch", message)
    try:
        same = {tag for text in wheel.declared_tags for tag in parse_tag(text[:500])} == wheel.tags
    except ValueError:
        same = False
    if not same:
        yield finding(
            "tags-differ",
            f"The file name is tagged {listing(sorted(map(str, wheel.tags)))}, "
            f"but WHEEL says {listing(wheel.declared_tags) or 'nothing'}.",
        )


def _check_record(wheel: Contents) -> Iterator[Finding]:
    unhashed = {f"{wheel.dist_info}/{name}" for name in ("RECORD", "RECORD.jws", "RECORD.p7s")}
    for member in sorted((wheel.hashes.keys() | wheel.recorded_hashes.keys()) - unhashed):
        actual, recorded = wheel.hashes.get(member), wheel.recorded_hashes.get(member)
        if actual == recorded or member.endswith("/"):
            continue
        if actual is None:
            problem = "is in RECORD, but not in the wheel"
        elif recorded is None:
            problem = "is not in RECORD"
        elif recorded.partition("=")[0] not in HASHES:
            problem = "has no usable hash in RECORD"
        else:
            problem = "does not match its hash in RECORD: it changed after the wheel was packed"
        yield finding("record", f"{member} {problem}.", member)
