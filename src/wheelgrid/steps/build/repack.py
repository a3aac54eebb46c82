"""Rewriting a wheel so that its bytes depend on its contents alone, with the labels that the matrix asks for."""

import base64
import csv
import hashlib
import io
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from wheelgrid.base.errors import CellError
from wheelgrid.base.files import replacing
from wheelgrid.model.frameworks import framework_named
from wheelgrid.model.records import Pin

_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)


def repack(
    wheel: Path,
    folder: Path,
    local_version: str | None = None,
    pinned: Pin | None = None,
    more: Callable[[str, zipfile.ZipFile], Mapping[str, bytes]] | None = None,
) -> Path:
    """Writes the wheel anew in `folder`, and returns its path. Faults such as a wrong RECORD stay, for the audit.

    `more` gets the new name and the old files, and returns files to add to the .dist-info folder.
    """
    try:
        parse_wheel_filename(wheel.name)
    except InvalidWheelFilename as error:
        raise CellError(f"The build made {wheel.name}, which is not a wheel's name.") from error
    label = ".".join(re.findall(r"[a-z0-9]+", (local_version or "").lower()))
    label = re.sub(r"(?<![a-z0-9])0+(?=[0-9]+(\.|$))", "", label)
    name, version, rest = wheel.name.split("-", 2)
    target = folder / f"{name}-{_labelled(version, label)}-{rest}"
    try:
        with replacing(target) as path, zipfile.ZipFile(wheel) as old, zipfile.ZipFile(path, "w") as new:
            _copy_members(old, new, label, pinned, more(target.name, old) if more else {})
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, csv.Error) as error:
        raise CellError(f"The build made a damaged {wheel.name}: {error}") from error
    return target


def _labelled(version: str, label: str) -> str:
    return f"{version}{'.' if '+' in version else '+'}{label}" if label else version


def _copy_members(
    old: zipfile.ZipFile, new: zipfile.ZipFile, label: str, pinned: Pin | None, more: Mapping[str, bytes]
) -> None:
    def renamed(name: str) -> str:
        return re.sub(r"^([^/-]+-)([^/]+)(?=\.(dist-info|data)/)", lambda m: m[1] + _labelled(m[2], label), name)

    def order(member: zipfile.ZipInfo) -> tuple[bool, bool, str]:
        return (".dist-info/" in member.filename, member.filename.endswith(".dist-info/RECORD"), member.filename)

    rewritten: dict[str, bytes] = {}
    for member in sorted((member for member in old.infolist() if not member.is_dir()), key=order):
        info = zipfile.ZipInfo(renamed(member.filename), _ZIP_EPOCH)
        info.external_attr = (0o100755 if member.external_attr >> 16 & 0o100 else 0o100644) << 16
        info.compress_type, info.file_size = zipfile.ZIP_DEFLATED, member.file_size
        if (label or pinned) and re.fullmatch(r"[^/]+\.dist-info/METADATA", member.filename):
            rewritten[member.filename] = _rewrite_metadata(old.read(member).decode(), label, pinned).encode()
            new.writestr(info, rewritten[member.filename])
        elif re.fullmatch(r"[^/]+\.dist-info/RECORD", member.filename):
            rows = [row for row in csv.reader(old.read(member).decode().splitlines()) if row]
            rows = [[renamed(n), *(_digest(rewritten[n]) if n in rewritten else rest)] for n, *rest in rows]
            for name, content in more.items():
                added = zipfile.ZipInfo(info.filename.removesuffix("RECORD") + name, _ZIP_EPOCH)
                added.external_attr = 0o100644 << 16
                new.writestr(added, content, zipfile.ZIP_DEFLATED)
                rows.append([added.filename, *_digest(content)])
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(sorted(rows))
            new.writestr(info, text.getvalue())
        else:
            with old.open(member) as source, new.open(info, "w") as target:
                shutil.copyfileobj(source, target, 1 << 20)


def _digest(content: bytes) -> list[str]:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return [f"sha256={encoded}", str(len(content))]


def _rewrite_metadata(text: str, label: str, pinned: Pin | None) -> str:
    head, _, body = text.replace("\r\n", "\n").partition("\n\n")
    lines = []
    for line in head.rstrip("\n").split("\n"):
        key, _, value = line.partition(": ")
        if key == "Version":
            lines.append(f"Version: {_labelled(value.strip(), label)}")
        elif not (pinned and key == "Requires-Dist" and _names_framework(value, pinned)):
            lines.append(line)
    if pinned:
        lines.append(f"Requires-Dist: {pinned.name}=={pinned.version}")
    return "\n".join(lines) + f"\n\n{body}"


def _names_framework(requirement: str, framework: Pin) -> bool:
    return canonicalize_name(Requirement(requirement).name) in framework_named(framework.name).distributions
