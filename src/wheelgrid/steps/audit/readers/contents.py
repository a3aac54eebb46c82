"""Everything that the checks need from the audited wheel, gathered in one pass over it."""

import base64
import csv
import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.parser import HeaderParser
from functools import cached_property
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from wheelgrid.base.errors import CellError
from wheelgrid.steps.audit.known import FRAMEWORK_LIBRARIES, library_stem
from wheelgrid.steps.audit.readers import elf, fatbin
from wheelgrid.steps.audit.readers.archive import chunks, installed_path, map_members, open_wheel, unpacked
from wheelgrid.steps.audit.readers.binary import MalformedError, Window
from wheelgrid.steps.audit.readers.script import Script, read_script

MAX_METADATA_BYTES = 64_000_000
MAX_SCRIPT_BYTES = 1_000_000
# The wheel format forbids weaker ones.
HASHES = ("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")


class File(NamedTuple):
    size: int
    packed: int
    crc: int


@dataclass(frozen=True)
class Contents:
    filename: str
    size: int
    files: dict[str, File]
    # These three come from the file name.
    name: str
    version: Version
    tags: frozenset[Tag]
    dist_info: str
    declared_name: str
    declared_version: str
    declared_tags: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    requires_python: str
    # The text of entry_points.txt.
    entry_points: str
    # By member, as RECORD writes them: "sha256=...".
    recorded_hashes: dict[str, str]
    hashes: dict[str, str]
    libraries: dict[str, elf.Library]
    # Of libraries, and of cubin, fat binary and PTX files.
    gpu_code: dict[str, fatbin.GpuCode]
    # Why each of these binaries could not be read.
    malformed: dict[str, str]
    scripts: dict[str, Script]

    @property
    def linked_frameworks(self) -> list[str]:
        stems = {library_stem(name) for library in self.libraries.values() for name in library.needed}
        return sorted({FRAMEWORK_LIBRARIES[stem] for stem in stems & FRAMEWORK_LIBRARIES.keys()})

    @cached_property
    def loads_libraries(self) -> bool:
        """Whether its Python code loads libraries by hand, and so may make up for a search path."""
        return any(script.loads_libraries for script in self.scripts.values())

    @cached_property
    def extension_modules(self) -> list[str]:
        """The libraries that `import` can load."""
        return [
            member
            for member, library in self.libraries.items()
            for name in [member.rpartition("/")[2].partition(".")[0]]
            if member.endswith(".so") and not library.exports.isdisjoint([f"PyInit_{name}", f"PyModExport_{name}"])
        ]


class _Found(NamedTuple):
    library: elf.Library | None = None
    gpu_code: fatbin.GpuCode | None = None
    problem: str | None = None
    script: Script | None = None


def read_wheel(
    path: Path, python: str | None = None, seen: fatbin.SeenImages | None = None, *, scripts: bool = True
) -> Contents:
    """Reads the wheel, its Python files by the grammar of `python` and, given `seen`, every kernel."""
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
        metadata = parse_email(_read_text(archive, f"{dist_info}/METADATA"))[0]
        declared_tags = HeaderParser().parsestr(_read_text(archive, f"{dist_info}/WHEEL")).get_all("Tag", [])
        record = _read_record(archive, f"{dist_info}/RECORD")
        entry_file = f"{dist_info}/entry_points.txt"
        entry_points = _read_text(archive, entry_file) if entry_file in names else ""
        results = map_members(lambda member: _read_member(archive, member, record, python, seen, scripts), members)
    by_member = {member: found for member, (_, found) in zip(names, results, strict=True)}
    return Contents(
        filename=path.name,
        size=path.stat().st_size,
        files={member.filename: File(member.file_size, member.compress_size, member.CRC) for member in members},
        name=name,
        version=version,
        tags=tags,
        dist_info=dist_info,
        declared_name=metadata.get("name", "").strip(),
        declared_version=metadata.get("version", "").strip(),
        declared_tags=tuple(tag.strip() for tag in declared_tags),
        requirements=read_requirements(metadata.get("requires_dist", [])),
        requires_python=metadata.get("requires_python", ""),
        entry_points=entry_points,
        recorded_hashes=record,
        hashes={member: digest for member, (digest, _) in zip(names, results, strict=True)},
        libraries={member: found.library for member, found in by_member.items() if found.library},
        gpu_code={member: found.gpu_code for member, found in by_member.items() if found.gpu_code},
        malformed={member: found.problem for member, found in by_member.items() if found.problem},
        scripts={member: found.script for member, found in by_member.items() if found.script},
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


def _read_record(archive: zipfile.ZipFile, name: str) -> dict[str, str]:
    try:
        rows = [row for row in csv.reader(StringIO(_read_text(archive, name), newline="")) if row]
    except csv.Error as error:
        raise MalformedError(f"{name} is not CSV: {error}") from error
    return {row[0]: row[1].rstrip("=") if len(row) > 1 else "" for row in rows}


def read_requirements(lines: Iterable[str]) -> tuple[Requirement, ...]:
    """Returns the requirements, with canonical names. The resolver reports a bad one, with more to say about it."""
    requirements = []
    for line in lines:
        with suppress(InvalidRequirement, RecursionError):
            requirements.append(Requirement(line))
            requirements[-1].name = canonicalize_name(requirements[-1].name)
    return tuple(requirements)


def _read_member(
    archive: zipfile.ZipFile,
    member: zipfile.ZipInfo,
    record: dict[str, str],
    python: str | None,
    seen: fatbin.SeenImages | None,
    scripts: bool,
) -> tuple[str, _Found]:
    recorded = record.get(member.filename, "").partition("=")[0]
    digest = hashlib.new(recorded if recorded in HASHES else "sha256")

    def hashed() -> Iterator[bytes]:
        for chunk in chunks(archive, member):
            digest.update(chunk)
            yield chunk

    content = hashed()
    first = next(content, b"")
    found = _Found()
    if first.startswith((elf.MAGIC, fatbin.MAGIC)) or member.filename.endswith(".ptx"):
        with unpacked(chain([first], content), member.file_size) as file:
            try:
                found = _read_binary(file, seen)
            except MalformedError as error:
                found = _Found(problem=str(error))
    elif scripts and member.filename.endswith(".py") and member.file_size <= MAX_SCRIPT_BYTES:
        found = _Found(script=read_script(b"".join([first, *content]), installed_path(member.filename), python))
    elif member.filename.endswith(".so") and not _stands_for_a_link(member.filename, first):
        found = _Found(problem="it is not an ELF file")
    for _ in content:
        pass
    return f"{digest.name}={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}", found


def _stands_for_a_link(name: str, start: bytes) -> bool:
    """Wheels cannot hold symbolic links, so some hold a linker script or the target's name."""
    return b".so" in start and b"\0" not in start and not re.search(r"\.(abi3|cpython-[^./]+)\.so$", name)


def _read_binary(file: Window, seen: fatbin.SeenImages | None) -> _Found:
    kernels = seen is not None
    if file.head(4) == fatbin.MAGIC:
        return _Found(gpu_code=fatbin.read_fatbins(file, None, seen))
    if file.head(4) != elf.MAGIC:
        return _Found(gpu_code=fatbin.read_ptx_file(file, kernels=kernels))
    binary = elf.Elf(file)
    if binary.machine in elf.GPU_MACHINES:
        return _Found(gpu_code=fatbin.read_cubin_file(binary, kernels=kernels) if binary.machine == "cuda" else None)
    section = binary.named(".nv_fatbin")
    gpu_code = fatbin.read_fatbins(section, binary.named("__nv_relfatbin"), seen) if section else None
    return _Found(binary.library(), gpu_code)
