"""Writing a push's wheels and objects to the shared cache."""

from collections.abc import Sequence
from pathlib import Path

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.base.files import sha256_of_file
from wheelgrid.model.records import BuiltWheel
from wheelgrid.steps.publish.store import Store
from wheelgrid.storage.shared_cache import (
    ObjectsEntry,
    WheelEntry,
    objects_entry_key,
    objects_key,
    wheel_entry_key,
    wheel_key,
)


def store_wheel(store: Store, root: str, wheel: BuiltWheel, path: Path) -> None:
    assert wheel.key
    key = root + wheel_entry_key(wheel.key)
    standing = store.read_document(WheelEntry, key)
    # A bucket's expiry rule may have taken the wheel and left its entry.
    if standing and store.size(root + wheel_key(standing.wheel.sha256)) is not None:
        return
    _store_by_content(store, root + wheel_key(wheel.sha256), path, wheel.sha256)
    write = store.write if standing else store.create
    write(key, WheelEntry(wheel=wheel).to_json().encode())


def store_objects(store: Store, root: str, cell_id: str, path: Path, commit_time: int) -> None:
    key = root + objects_entry_key(cell_id)
    standing = store.read_document(ObjectsEntry, key)
    if standing and standing.commit_time > commit_time:
        return
    mine = ObjectsEntry(sha256=sha256_of_file(path), commit_time=commit_time)
    _store_by_content(store, root + objects_key(cell_id, mine.sha256), path, mine.sha256)
    seen = {mine.sha256}

    def newest(found: Sequence[bytes | None]) -> bytes:
        entry = store.parse(ObjectsEntry, key, found[0]) if found[0] else mine
        # On a tie, give way to a publisher that came in the meantime, or the two would take turns for ever.
        replace = entry.commit_time < commit_time or entry == standing
        seen.add(entry.sha256)
        return (mine if replace else entry).to_json().encode()

    kept = store.parse(ObjectsEntry, key, store.settle([key], newest))
    for sha256 in seen - {kept.sha256}:
        store.delete(root + objects_key(cell_id, sha256))


def _store_by_content(store: Store, key: str, path: Path, sha256: str) -> None:
    if store.size(key) is None:
        store.upload(key, path, sha256)
        if not (found := store.hash(key)) or found.sha256 != sha256:
            store.delete(key)
            raise InfrastructureError(f"{store.location}{key} is missing or damaged after its upload.", "Run it again.")
