"""Reading from a bucket, with retries, and never half a file."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from wheelgrid.base.errors import ConfigError, InfrastructureError
from wheelgrid.base.files import replacing
from wheelgrid.model.stored import MAX_DOCUMENT_BYTES, Document
from wheelgrid.storage.backoff import Backoff
from wheelgrid.storage.buckets.base import Download, MissingError, Readable, TransientError
from wheelgrid.storage.buckets.folder import FolderBucket
from wheelgrid.storage.urls import Location

T = TypeVar("T")
D = TypeVar("D", bound=Document)


@dataclass(frozen=True)
class Stored:
    data: bytes
    version: str


class DigestError(Exception):
    """A whole file arrived, but not the expected one."""


class Reader:
    """Each method gives None, or False, for a key that is not there."""

    def __init__(self, bucket: Readable, location: Location, backoff: Backoff) -> None:
        self._readable = bucket
        self.location = location
        self.backoff = backoff

    def fetch(self, key: str) -> Stored | None:
        def collect(download: Download) -> Stored:
            data = bytearray()
            for chunk in _whole(download):
                data += chunk
                if len(data) > MAX_DOCUMENT_BYTES:
                    raise ConfigError(f"{self.location}{key} is too large to be wheelgrid's.", "Remove it.")
            return Stored(bytes(data), download.version)

        return self._get(key, collect)

    def read(self, key: str) -> bytes | None:
        stored = self.fetch(key)
        return stored.data if stored else None

    def parse(self, kind: type[D], key: str, data: bytes) -> D:
        return kind.from_json(data.decode(errors="replace"), f"{self.location}{key}")

    def read_document(self, kind: type[D], key: str) -> D | None:
        data = self.read(key)
        return None if data is None else self.parse(kind, key, data)

    def sha256(self, key: str) -> str | None:
        def digest(download: Download) -> str:
            seen = hashlib.sha256()
            for chunk in _whole(download):
                seen.update(chunk)
            return seen.hexdigest()

        return self._get(key, digest)

    def save(self, key: str, sha256: str, path: Path) -> bool:
        """Raises DigestError, and leaves `path` alone, if the bytes are others."""

        def write(download: Download) -> bool:
            seen = hashlib.sha256()
            with replacing(path) as temporary, temporary.open("wb") as file:
                for chunk in _whole(download):
                    seen.update(chunk)
                    file.write(chunk)
                if seen.hexdigest() != sha256:
                    raise DigestError
            return True

        try:
            return bool(self._get(key, write))
        except OSError as error:
            raise InfrastructureError(f"Cannot write {path}: {error.strerror}.", "Check the disk.") from None

    def _get(self, key: str, consume: Callable[[Download], T]) -> T | None:
        def once() -> T | None:
            try:
                with self._readable.get(key) as download:
                    return consume(download)
            except MissingError:
                return None

        return self.backoff.retry(f"read {self.location}{key}", once)


def _whole(download: Download) -> Iterator[bytes]:
    received = 0
    for chunk in download.chunks:
        received += len(chunk)
        yield chunk
    if download.size not in (None, received):
        raise TransientError(f"the answer ended after {received} of {download.size} bytes")


def open_reader(location: Location, environ: Mapping[str, str], backoff: Backoff) -> Reader:
    """Needs no keys, and sends none."""
    if location.scheme == "file":
        return Reader(FolderBucket(), location, backoff)
    from wheelgrid.storage.buckets.anonymous import AnonymousBucket

    return Reader(AnonymousBucket(location, environ), location, backoff)
