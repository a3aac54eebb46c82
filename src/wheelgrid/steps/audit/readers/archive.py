"""A wheel as a zip file: its limits, its errors, and unpacking one member at a time."""

import errno
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

from wheelgrid.base.errors import CellError, ConfigError, InfrastructureError
from wheelgrid.steps.audit.readers.binary import MalformedError, Window

MAX_MEMBERS = 500_000
MAX_UNPACKED_BYTES = 64_000_000_000
# A wheel may unpack to this many times its size, or to ALWAYS_UNPACKED_BYTES.
MAX_RATIO = 100
ALWAYS_UNPACKED_BYTES = 1_000_000_000
MAX_IN_MEMORY_BYTES = 16_000_000
CHUNK_BYTES = 1 << 20
MAX_THREADS = 4

_DAMAGE = (MalformedError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_ENCRYPTED = 1

T = TypeVar("T")


@contextmanager
def open_wheel(path: Path) -> Iterator[zipfile.ZipFile]:
    """Opens the archive. Damage met anywhere inside the block becomes a CellError."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            _check_limits(archive.infolist(), os.fstat(file.fileno()).st_size)
            yield archive
    except (*_DAMAGE, OSError) as error:
        # A seek to a damaged offset gives EINVAL; any other OSError is the machine's.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise InfrastructureError(
                f"Cannot unpack {path.name}: {error.strerror}.",
                f"The audit needs room for large libraries in {tempfile.gettempdir()}; TMPDIR moves that.",
            ) from error
        raise CellError(
            f"{path.name} is not a readable wheel: {str(error)[:300] or 'a file in it is cut short'}.",
            "It may be truncated or damaged. Build or download it again.",
        ) from error


def _check_limits(members: list[zipfile.ZipInfo], size: int) -> None:
    if len(members) > MAX_MEMBERS:
        raise MalformedError(f"it has more than the limit of {MAX_MEMBERS:,} files")
    limit = min(MAX_UNPACKED_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_RATIO * size))
    if sum(member.file_size for member in members) > limit:
        raise MalformedError(f"it unpacks to more than the limit of {limit // 1_000_000:,} MB for its size")
    for member in members:
        # zipfile puts no bound on the memory that the other methods use.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise MalformedError(f"{member.filename!r} is compressed with a method other than deflate")
        if member.flag_bits & _ENCRYPTED:
            raise MalformedError(f"{member.filename!r} is encrypted")
        if not member.filename or not 0 <= member.header_offset < size:
            raise MalformedError("its list of files is damaged")


def installed_path(member: str) -> str:
    """Returns where a member lands, relative to site-packages. One that lands elsewhere keeps its name."""
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member)


def chunks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(member) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


@contextmanager
def unpacked(content: Iterator[bytes], size: int) -> Iterator[Window]:
    """Gives the content random access: in memory if small, else in a nameless temporary file."""
    if size <= MAX_IN_MEMORY_BYTES:
        yield Window.of(b"".join(content))
        return
    file: IO[bytes]
    with tempfile.TemporaryFile() as file:
        file.writelines(content)
        yield Window(file, 0, file.tell())


def map_members(read: Callable[[zipfile.ZipInfo], T], members: Sequence[zipfile.ZipInfo]) -> list[T]:
    """Returns `read` of each member, in order. Large ones go to threads: inflating and hashing release the GIL."""
    large = sorted((member for member in members if member.file_size > CHUNK_BYTES), key=lambda m: -m.file_size)
    pool = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1))
    try:
        started = {member: pool.submit(read, member) for member in large}
        small = {member: read(member) for member in members if member not in started}
        return [started[member].result() if member in started else small[member] for member in members]
    finally:
        pool.shutdown(cancel_futures=True)
