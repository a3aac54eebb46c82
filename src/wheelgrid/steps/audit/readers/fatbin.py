"""The GPU code in a fat binary, the container in which nvcc embeds cubins (SASS) and PTX.

NVIDIA does not document the format. The tests compare this reader with cuobjdump.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import lz4.block  # type: ignore[import-untyped]
import zstandard

from wheelgrid.steps.audit.readers import elf
from wheelgrid.steps.audit.readers.binary import MalformedError, Window

MAGIC = b"\x50\xed\x55\xba"
# An image larger than this is taken to hold kernels, unopened.
MAX_IMAGE_BYTES = 32_000_000
MAX_OPENED_BYTES = 4_000_000_000

_CONTAINER = struct.Struct("<4s2xHQ")
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_CUDA_NOTE = struct.Struct("<28xH")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x2000, 0x8000, 0x100000, 0x200000
_FIRST_ABI_WITH_NOTES = 8
_CUDA_OF_PTX = {b"7": 11, b"8": 12, b"9": 13}


@dataclass(frozen=True)
class GpuCode:
    # Targets that have kernels: sm_80, sm_90a, compute_90.
    targets: tuple[str, ...] = ()
    # Targets with empty images only. nvcc emits those for its link step and for a file without kernels.
    empty_targets: tuple[str, ...] = ()
    # The major CUDA versions that compiled the first kernels of each target.
    cuda_majors: frozenset[int] = frozenset()


class _Entry(NamedTuple):
    target: str
    flags: int
    payload: Window
    size: int


class _Image(NamedTuple):
    has_kernels: bool
    cuda_major: int | None = None


def read_fatbins(section: Window, relocatable: Window | None = None) -> GpuCode:
    """Returns the targets in a library. Of relocatable code (nvcc -rdc) only the PTX counts: the driver links it."""
    unlinked = _entries(relocatable) if relocatable else ()
    found: dict[str, _Image] = {}
    opened = 0
    for entry in chain(_entries(section), (entry for entry in unlinked if entry.target.startswith("compute_"))):
        # One image with kernels settles a target, so most images are never decompressed.
        if entry.target in found and found[entry.target].has_kernels:
            continue
        if entry.size > MAX_IMAGE_BYTES:
            found[entry.target] = _Image(has_kernels=True)
            continue
        opened += entry.size
        if opened > MAX_OPENED_BYTES:
            raise MalformedError(f"it holds over {MAX_OPENED_BYTES // 10**9} GB of GPU images with no kernels")
        data = _decompress(entry)
        if entry.target.startswith("compute_"):
            found[entry.target] = _read_ptx(data)
        elif data.startswith(elf.MAGIC):
            found[entry.target] = _read_cubin(elf.Elf(Window.of(data)))
        else:
            found[entry.target] = _Image(has_kernels=True)
    return _summary(found)


def read_cubin_file(cubin: elf.Elf) -> GpuCode:
    """Returns the target of a cubin outside any fat binary. Its header has the number, but no suffix."""
    number = cubin.flags >> 8 if cubin.abi >= _FIRST_ABI_WITH_NOTES else cubin.flags
    return _summary({f"sm_{number & 0xFF}": _read_cubin(cubin)})


def read_ptx_file(file: Window) -> GpuCode:
    text = file.head(MAX_IMAGE_BYTES)
    target = re.search(rb"\.target[ \t]+sm_([0-9]{2,3}[af]?)\b", text)
    return _summary({f"compute_{target[1].decode()}": _read_ptx(text)} if target else {})


def _summary(found: dict[str, _Image]) -> GpuCode:
    # SASS before PTX, each by rising number.
    ordered = sorted(found, key=lambda target: (target[0] == "c", len(target.rstrip("af")), target))
    return GpuCode(
        targets=tuple(target for target in ordered if found[target].has_kernels),
        empty_targets=tuple(target for target in ordered if not found[target].has_kernels),
        cuda_majors=frozenset(major for has_kernels, major in found.values() if has_kernels and major),
    )


def _entries(section: Window) -> Iterator[_Entry]:
    offset = 0
    while offset < section.size:
        ahead = section.part(offset, section.size - offset, "a fat binary").head(256)
        if padding := len(ahead) - len(ahead.lstrip(b"\0")):
            offset += padding
            continue
        magic, header_size, size = section.unpack(_CONTAINER, offset, "a fat binary")
        if magic != MAGIC or header_size < _CONTAINER.size:
            raise MalformedError(f"its GPU code has no fat binary header at byte {offset}")
        yield from _container_entries(section.part(offset + header_size, size, "a fat binary"))
        offset += header_size + size


def _container_entries(container: Window) -> Iterator[_Entry]:
    offset = 0
    while offset < container.size:
        kind, header_size, size, packed_size, number, flags, unpacked_size = container.unpack(
            _ENTRY, offset, "a GPU image"
        )
        if header_size < _ENTRY.size:
            raise MalformedError("a GPU image has a damaged header")
        payload = container.part(offset + header_size, size, "a GPU image")
        offset += header_size + size
        if kind not in (_PTX, _CUBIN):
            continue
        suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
        target = f"{'compute' if kind == _PTX else 'sm'}_{number}{suffix}"
        if flags & (_LZ4 | _ZSTD):
            payload, size = payload.part(0, packed_size, "a GPU image"), unpacked_size
        yield _Entry(target, flags, payload, size)


def _decompress(entry: _Entry) -> bytes:
    data = entry.payload.read()
    try:
        if entry.flags & _ZSTD:
            # Read as a stream, since the one-shot call allocates whatever size the frame claims.
            return zstandard.ZstdDecompressor().stream_reader(data).read(entry.size)
        if entry.flags & _LZ4:
            return bytes(lz4.block.decompress(data, uncompressed_size=entry.size))
    except (zstandard.ZstdError, lz4.block.LZ4BlockError, ValueError) as error:
        raise MalformedError(f"its {entry.target} code cannot be decompressed") from error
    return data


def _read_ptx(text: bytes) -> _Image:
    version = re.search(rb"\.version[ \t]+([0-9]+)\.", text)
    return _Image(b".entry" in text, _CUDA_OF_PTX.get(version[1]) if version else None)


def _read_cubin(cubin: elf.Elf) -> _Image:
    has_kernels = any(section.name.startswith(".text.") for section in cubin.sections)
    toolkit = cubin.version
    if cubin.abi >= _FIRST_ABI_WITH_NOTES:
        note = cubin.named(".note.nv.cuinfo")
        toolkit = note.unpack(_CUDA_NOTE, 0, "a cubin's note")[0] if note else 0
    # 129 stands for 12.9.
    return _Image(has_kernels, toolkit // 10 if 90 <= toolkit < 300 else None)
