"""Pinning the framework's wheel to its bytes, and learning what it depends on."""

import io
from dataclasses import asdict
from pathlib import Path

from wheelgrid.base.errors import CellError, InfrastructureError
from wheelgrid.machine.cache.downloads import GoneError, fetch, fetch_current
from wheelgrid.machine.host import Machine
from wheelgrid.machine.network import local_path
from wheelgrid.model.records import Pin
from wheelgrid.model.wheelfile import Metadata, read_metadata
from wheelgrid.packages.index import list_wheels


def download(machine: Machine, pin: Pin) -> tuple[Pin, Path]:
    """The wheel's file, and its pin with the digest filled in."""
    if pin.sha256:
        return pin, fetch(machine, pin.url, pin.filename, pin.sha256)
    path, sha256 = fetch_current(machine, pin.url, pin.filename)
    version = read_metadata(path, pin.filename).version
    if pin.version and version != pin.version:
        raise GoneError(f"{pin.url} now holds {version}, not the locked {pin.version}.", "Start a new run.")
    return pin.changed(sha256=sha256), path


def download_dependency(machine: Machine, pin: Pin) -> Path:
    """A lock may come from a machine with another mirror; the digest makes any copy the same file."""
    try:
        return download(machine, pin)[1]
    except (GoneError, InfrastructureError):
        for link in list_wheels(machine.network, machine.network.default_index, pin.name):
            if pin.sha256 and link.pin.sha256 == pin.sha256 and link.pin.url != pin.url:
                return download(machine, link.pin)[1]
        raise


def inspect(machine: Machine, pin: Pin, *, needed: bool) -> tuple[Pin, Metadata]:
    """A wheel that no selected cell needs may be gigabytes, so only its metadata is read if that can be done."""
    metadata = None if needed else _peek(machine, pin)
    if metadata is None:
        pin, path = download(machine, pin)
        metadata = read_metadata(path, pin.filename)
    if metadata.name != pin.name:
        raise CellError(f"{pin.url} holds {metadata.name}, not {pin.name}.", "Correct the [framework] table.")
    if pin.version and pin.version != metadata.version:
        raise CellError(
            f"{pin.filename} holds version {metadata.version}.", "Name a wheel whose bytes change as framework.url."
        )
    return pin.changed(version=metadata.version), metadata


def _peek(machine: Machine, pin: Pin) -> Metadata | None:
    if pin.sha256 and isinstance(known := machine.cache.recall(f"metadata-{pin.sha256}"), dict):
        return Metadata(known["name"], known["version"], tuple(known["requires"]), tuple(known["extras"]))
    if local_path(pin.url):
        return None
    try:
        metadata = read_metadata(io.BufferedReader(_RemoteFile(machine, pin.url), 1 << 18), pin.filename)
    except (_NoRangesError, OSError):
        return None
    if pin.sha256:
        machine.cache.remember(f"metadata-{pin.sha256}", asdict(metadata))
    return metadata


class _NoRangesError(Exception):
    pass


class _RemoteFile(io.RawIOBase):
    def __init__(self, machine: Machine, url: str) -> None:
        self._network, self._url, self._position = machine.network, url, 0
        self._size = self._read(0, 1)[1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = min(len(buffer), self._size - self._position)
        data = self._read(self._position, count)[0] if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, start: int, count: int) -> tuple[bytes, int]:
        headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        response = self._network.get(self._url, headers)
        if response is None:
            raise _NoRangesError
        with response:
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code != 206 or not size.isdigit():
                raise _NoRangesError
            return response.content[:count], int(size)
