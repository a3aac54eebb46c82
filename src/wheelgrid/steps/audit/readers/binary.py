"""Bounded reads from a file that may be huge, cut short or hostile."""

import struct
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any, Self

MAX_TABLE_BYTES = 256_000_000


class MalformedError(Exception):
    """The bytes are not what their format promises."""


@dataclass(frozen=True)
class Window:
    """A range of a file. No read leaves it."""

    file: IO[bytes]
    start: int
    size: int

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(BytesIO(data), 0, len(data))

    def part(self, offset: int, size: int, what: str) -> "Window":
        if offset + size > self.size:
            raise MalformedError(f"{what} is cut short")
        return Window(self.file, self.start + offset, size)

    def read(self) -> bytes:
        if self.size > MAX_TABLE_BYTES:
            raise MalformedError(f"a table is larger than the limit of {MAX_TABLE_BYTES // 1_000_000} MB")
        return self.head(self.size)

    def head(self, size: int) -> bytes:
        self.file.seek(self.start)
        return self.file.read(min(size, self.size))

    def unpack(self, layout: struct.Struct, offset: int, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.part(offset, layout.size, what).read())


class Strings:
    """A table of strings that end in a zero byte."""

    def __init__(self, data: bytes) -> None:
        # Latin-1 keeps one character a byte, so offsets hold.
        self._text = data.decode("latin-1")
        # Names may overlap, so a small table could otherwise spell out gigabytes.
        self._budget = 4 * len(data) + 1_000_000

    def at(self, offset: int) -> str:
        end = self._text.find("\0", offset) if offset < len(self._text) else -1
        if end < 0:
            raise MalformedError("a name lies outside its string table")
        self._budget -= end - offset
        if self._budget < 0:
            raise MalformedError("its names are far longer than their string table")
        return self._text[offset:end]
