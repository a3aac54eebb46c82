"""A cache in a bucket, for short-lived hosts. Anyone reads it; only the publish step writes it."""

from collections.abc import Mapping
from pathlib import Path

from wheelgrid.base.errors import ConfigError, InfrastructureError
from wheelgrid.model.config.publish import SharedCache
from wheelgrid.model.records import BuiltWheel, Sha256
from wheelgrid.model.stored import Document
from wheelgrid.storage.backoff import Backoff
from wheelgrid.storage.reader import DigestError, open_reader
from wheelgrid.storage.urls import parse_folder

OBJECTS = "objects.tar"
# A build can do without the cache, so it does not wait long for it.
_BRIEF = Backoff(attempts=2)
_MISSES = (ConfigError, InfrastructureError, DigestError)


class WheelEntry(Document):
    wheel: BuiltWheel


class ObjectsEntry(Document):
    sha256: Sha256
    commit_time: int


def wheel_entry_key(key: str) -> str:
    return f"wheels/{key}.json"


def objects_entry_key(cell_id: str) -> str:
    return f"objects/{cell_id}.json"


def wheel_key(sha256: str) -> str:
    return f"wheels/{sha256}.whl"


def objects_key(cell_id: str, sha256: str) -> str:
    return f"objects/{cell_id}.{sha256}.tar"


def fetch_wheel(
    cache: SharedCache, key: str, environ: Mapping[str, str], into: Path, *, backoff: Backoff = _BRIEF
) -> BuiltWheel | None:
    root = parse_folder(cache.url, cache.endpoint, environ)
    reader = open_reader(root.location, environ, backoff)
    try:
        entry = reader.read_document(WheelEntry, root.key + wheel_entry_key(key))
        if entry is None or (entry.wheel.key, entry.wheel.built_by) != (key, "push"):
            return None
        wheel = entry.wheel
        return wheel if reader.save(root.key + wheel_key(wheel.sha256), wheel.sha256, into / wheel.name) else None
    except _MISSES:
        return None


def fetch_objects(
    cache: SharedCache, cell_id: str, environ: Mapping[str, str], to_file: Path, *, backoff: Backoff = _BRIEF
) -> bool:
    root = parse_folder(cache.url, cache.endpoint, environ)
    reader = open_reader(root.location, environ, backoff)
    try:
        entry = reader.read_document(ObjectsEntry, root.key + objects_entry_key(cell_id))
        if entry is None:
            return False
        return reader.save(root.key + objects_key(cell_id, entry.sha256), entry.sha256, to_file)
    except _MISSES:
        return False
