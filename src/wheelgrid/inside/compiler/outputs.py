"""Making sure that what a step wrote is whole.

On a full disk cicc, ptxas and fatbinary can end well with their output cut short, and what is left of a PTX file may
be valid. So they write into memory, and the files are written from there, where a failure is seen.
"""

from __future__ import annotations

import os
import platform
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

# conda's Pythons are built for a C library that has no function for it.
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_CLOSE_ON_EXEC = 1
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_FATBIN_HEADER = struct.Struct("<6xHQ")


@contextmanager
def in_memory(names: Sequence[str]) -> Iterator[dict[str, BinaryIO]]:
    """Makes each name lead to a file in memory, for a process that inherits the files."""
    with ExitStack() as stack:
        files = {name: stack.enter_context(_memory_file()) for name in names}
        for name, file in files.items():
            Path(name).unlink(missing_ok=True)
            Path(name).symlink_to(f"/proc/self/fd/{file.fileno()}")
            stack.callback(Path(name).unlink, missing_ok=True)
        yield files


def is_whole(name: str, content: bytes) -> bool:
    """Whether a file that is kept ends where its own header, or its kind, says."""
    if content.startswith(b"\x7fELF\x02\x01") and len(content) >= _ELF_HEADER.size:
        segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_HEADER.unpack_from(content)
        end: int = max(segments_at + segment_size * segments, sections_at + section_size * sections)
        return end <= len(content)
    if name.endswith(".fatbin") and len(content) >= _FATBIN_HEADER.size:
        return bool(sum(_FATBIN_HEADER.unpack_from(content)) <= len(content))
    if name.endswith((".ptx", ".c", ".cpp")):
        return content.endswith((b"\n", b"\0"))
    return bool(content) and not name.endswith((".cubin", ".fatbin"))


def write_anew(name: str, content: bytes) -> None:
    """Writes a new file, as a compiler does, so that another link to the old one keeps its bytes."""
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(content)


def _memory_file() -> BinaryIO:
    import ctypes

    descriptor = ctypes.CDLL(None, use_errno=True).syscall(_MEMFD_CREATE[platform.machine()], b"step", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "rb")
