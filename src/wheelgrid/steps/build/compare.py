"""Saying where two wheels differ."""

import hashlib
import shutil
import tempfile
import zipfile
from pathlib import Path


def differences(one: Path, other: Path) -> list[str]:
    """Returns a line for each member that differs, with its ELF sections where it is a library."""
    with zipfile.ZipFile(one) as first, zipfile.ZipFile(other) as second:
        sums = [{m.filename: (m.CRC, m.file_size) for m in archive.infolist()} for archive in (first, second)]
        lines = [f"{name}: only in one of them" for name in sorted(sums[0].keys() ^ sums[1].keys())]
        for name in sorted(sums[0].keys() & sums[1].keys()):
            # RECORD differs whenever anything else does.
            if sums[0][name] != sums[1][name] and not name.endswith(".dist-info/RECORD"):
                left, right = _sections(first, name), _sections(second, name)
                changed = [section for section in {**left, **right} if left.get(section) != right.get(section)]
                lines.append(f"{name}: sections {', '.join(changed)}" if changed else name)
    return lines


def _sections(archive: zipfile.ZipFile, name: str) -> dict[str, bytes]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with archive.open(name) as member, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(member, file)
        try:
            sections = (s for s in ELFFile(file).iter_sections() if s["sh_type"] != "SHT_NOBITS")
            return {section.name: hashlib.sha256(section.data()).digest() for section in sections}
        except ELFError:
            return {}
