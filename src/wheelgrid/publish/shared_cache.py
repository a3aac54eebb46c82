"""A cache in a bucket, for short-lived hosts. Anyone reads it; only the publish step writes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from wheelgrid.config.matrix import SharedCache
from wheelgrid.errors import ConfigError, InfrastructureError
from wheelgrid.files import sha256_of_file
from wheelgrid.publish.address import parse_folder
from wheelgrid.publish.backoff import Backoff
from wheelgrid.publish.reader import DigestError, open_reader
from wheelgrid.publish.store import Store
from wheelgrid.records import BuiltWheel, Sha256
from wheelgrid.stored import Document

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


def _wheel_key(sha256: str) -> str:
    return f"wheels/{sha256}.whl"


def _objects_key(cell_id: str, sha256: str) -> str:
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
        return wheel if reader.save(root.key + _wheel_key(wheel.sha256), wheel.sha256, into / wheel.name) else None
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
        return reader.save(root.key + _objects_key(cell_id, entry.sha256), entry.sha256, to_file)
    except _MISSES:
        return False


def store_wheel(store: Store, root: str, wheel: BuiltWheel, path: Path) -> None:
    assert wheel.key
    key = root + wheel_entry_key(wheel.key)
    standing = store.read_document(WheelEntry, key)
    # A bucket's expiry rule may have taken the wheel and left its entry.
    if standing and store.size(root + _wheel_key(standing.wheel.sha256)) is not None:
        return
    _store_by_content(store, root + _wheel_key(wheel.sha256), path, wheel.sha256)
    write = store.write if standing else store.create
    write(key, WheelEntry(wheel=wheel).to_json().encode())


def store_objects(store: Store, root: str, cell_id: str, path: Path, commit_time: int) -> None:
    key = root + objects_entry_key(cell_id)
    standing = store.read_document(ObjectsEntry, key)
    if standing and standing.commit_time > commit_time:
        return
    mine = ObjectsEntry(sha256=sha256_of_file(path), commit_time=commit_time)
    _store_by_content(store, root + _objects_key(cell_id, mine.sha256), path, mine.sha256)
    seen = {mine.sha256}

    def newest(found: Sequence[bytes | None]) -> bytes:
        entry = store.parse(ObjectsEntry, key, found[0]) if found[0] else mine
        # On a tie, give way to a publisher that came in the meantime, or the two would take turns for ever.
        replace = entry.commit_time < commit_time or entry == standing
        seen.add(entry.sha256)
        return (mine if replace else entry).to_json().encode()

    kept = store.parse(ObjectsEntry, key, store.settle([key], newest))
    for sha256 in seen - {kept.sha256}:
        store.delete(root + _objects_key(cell_id, sha256))


def _store_by_content(store: Store, key: str, path: Path, sha256: str) -> None:
    if store.size(key) is None:
        store.upload(key, path, sha256)
