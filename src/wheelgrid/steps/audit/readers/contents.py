"""Everything that the checks need from the audited wheel, gathered in one pass over it."""

import base64
import csv
import hashlib
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from email.parser import HeaderParser
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from wheelgrid.base.errors import CellError
from wheelgrid.steps.audit.readers import elf, fatbin
from wheelgrid.steps.audit.readers.archive import chunks, map_members, open_wheel, unpacked
from wheelgrid.steps.audit.readers.binary import MalformedError, Window

MAX_METADATA_BYTES = 64_000_000
# The wheel format forbids weaker ones.
HASHES = ("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")


@dataclass(frozen=True)
class Contents:
    # These three come from the file name.
    name: str
    version: Version
    tags: frozenset[Tag]
    dist_info: str
    declared_name: str
    declared_version: str
    declared_tags: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    # By member, as RECORD writes them: "sha256=...".
    recorded_hashes: dict[str, str]
    hashes: dict[str, str]
    libraries: dict[str, elf.Library]
    # Of libraries, and of cubin, fat binary and PTX files.
    gpu_code: dict[str, fatbin.GpuCode]
    # Why each of these binaries could not be read.
    malformed: dict[str, str]


class _Binary(NamedTuple):
    library: elf.Library | None = None
    gpu_code: fatbin.GpuCode | None = None
    problem: str | None = None


def read_wheel(path: Path) -> Contents:
    with open_wheel(path) as archive:
        try:
            name, version, _, tags = parse_wheel_filename(path.name)
        except ValueError as error:
            raise CellError(
                f"{path.name} is not named like a wheel: {error}.", "Name it NAME-VERSION-PYTHON-ABI-PLATFORM.whl."
            ) from error
        members = [member for member in archive.infolist() if not member.is_dir()]
        names = [member.filename for member in members]
        _check_names(names)
        dist_info = _find_dist_info(names)
        metadata = _read_headers(archive, f"{dist_info}/METADATA")
        declared_tags = _read_headers(archive, f"{dist_info}/WHEEL").get_all("Tag", [])
        record = _read_record(archive, f"{dist_info}/RECORD")
        results = map_members(lambda member: _read_member(archive, member, record), members)
    binaries = {member: binary for member, (_, binary) in zip(names, results, strict=True)}
    return Contents(
        name=name,
        version=version,
        tags=tags,
        dist_info=dist_info,
        declared_name=metadata.get("Name", "").strip(),
        declared_version=metadata.get("Version", "").strip(),
        declared_tags=tuple(tag.strip() for tag in declared_tags),
        requirements=tuple(_requirements(metadata)),
        recorded_hashes=record,
        hashes={member: digest for member, (digest, _) in zip(names, results, strict=True)},
        libraries={member: binary.library for member, binary in binaries.items() if binary.library},
        gpu_code={member: binary.gpu_code for member, binary in binaries.items() if binary.gpu_code},
        malformed={member: binary.problem for member, binary in binaries.items() if binary.problem},
    )


def _check_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise MalformedError(f"it holds {name!r} {count} times")
        if name.startswith("/") or ".." in name.split("/"):
            raise MalformedError(f"{name!r} would be installed outside the environment")


def _find_dist_info(names: list[str]) -> str:
    folders = {top for top, slash, _ in (name.partition("/") for name in names) if slash}
    found = [folder for folder in folders if folder.endswith(".dist-info")]
    if len(found) != 1:
        raise MalformedError(f"it has {len(found)} .dist-info folders, where a wheel has one")
    return found[0]


def _read_text(archive: zipfile.ZipFile, name: str) -> str:
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise MalformedError(f"it has no {name}") from None
    if member.file_size > MAX_METADATA_BYTES:
        raise MalformedError(f"{name} is larger than the limit of {MAX_METADATA_BYTES // 1_000_000} MB")
    return b"".join(chunks(archive, member)).decode(errors="replace")


def _read_headers(archive: zipfile.ZipFile, name: str) -> Message:
    return HeaderParser().parsestr(_read_text(archive, name))


def _read_record(archive: zipfile.ZipFile, name: str) -> dict[str, str]:
    try:
        rows = [row for row in csv.reader(StringIO(_read_text(archive, name), newline="")) if row]
    except csv.Error as error:
        raise MalformedError(f"{name} is not CSV: {error}") from error
    return {row[0]: row[1].rstrip("=") if len(row) > 1 else "" for row in rows}


def _requirements(metadata: Message) -> Iterator[Requirement]:
    for line in metadata.get_all("Requires-Dist", []):
        # The resolver reports a bad one, with more to say about it.
        with suppress(InvalidRequirement, RecursionError):
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            yield requirement


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, record: dict[str, str]) -> tuple[str, _Binary]:
    recorded = record.get(member.filename, "").partition("=")[0]
    digest = hashlib.new(recorded if recorded in HASHES else "sha256")

    def hashed() -> Iterator[bytes]:
        for chunk in chunks(archive, member):
            digest.update(chunk)
            yield chunk

    content = hashed()
    first = next(content, b"")
    binary = _Binary()
    if first.startswith((elf.MAGIC, fatbin.MAGIC)) or member.filename.endswith(".ptx"):
        with unpacked(chain([first], content), member.file_size) as file:
            try:
                binary = _read_binary(file)
            except MalformedError as error:
                binary = _Binary(problem=str(error))
    elif member.filename.endswith(".so") and not _stands_for_a_link(first):
        binary = _Binary(problem="it is not an ELF file")
    for _ in content:
        pass
    return f"{digest.name}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}", binary


def _stands_for_a_link(start: bytes) -> bool:
    """Wheels cannot hold symbolic links, so some hold a linker script or the target's name."""
    return b".so" in start and b"\0" not in start


def _read_binary(file: Window) -> _Binary:
    if file.head(4) == fatbin.MAGIC:
        return _Binary(gpu_code=fatbin.read_fatbins(file))
    if file.head(4) != elf.MAGIC:
        return _Binary(gpu_code=fatbin.read_ptx_file(file))
    binary = elf.Elf(file)
    if binary.machine in elf.GPU_MACHINES:
        return _Binary(gpu_code=fatbin.read_cubin_file(binary) if binary.machine == "cuda" else None)
    section = binary.named(".nv_fatbin")
    gpu_code = fatbin.read_fatbins(section, binary.named("__nv_relfatbin")) if section else None
    return _Binary(binary.library(), gpu_code)
