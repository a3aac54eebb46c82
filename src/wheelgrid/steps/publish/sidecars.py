"""Writing the files beside a published wheel."""

import hashlib

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.base.files import sha256_of_value
from wheelgrid.model.records import CellRecord
from wheelgrid.steps.publish.index import note_key
from wheelgrid.steps.publish.store import MAX_ROUNDS, Store
from wheelgrid.storage.sidecars import LOCK, METADATA, RECORD, RecordHead
from wheelgrid.storage.urls import NOTES


def clear_leftovers(store: Store, folder: str, name: str) -> None:
    """Someone may have removed a wheel to free its name. Its sidecars must not describe the next one."""
    key = folder + name
    keys = [note_key(folder, name), key + RECORD, key + LOCK, key + METADATA]
    leftovers = [sidecar for sidecar in keys if store.size(sidecar) is not None]
    # Looked for last: sidecars follow their wheel, so without it they are no running publisher's.
    if leftovers and store.size(key) is None:
        for sidecar in leftovers:
            store.delete(sidecar)


def write_record_and_lock(store: Store, folder: str, record: CellRecord, lock: bytes) -> None:
    """The first lock stays, and the record that belongs to it follows.

    Two files cannot be written at once. So each publisher first puts its record aside under a name made
    from its lock, and whoever finds that lock alone can complete the pair.
    """
    assert record.wheel
    name, sha256 = record.wheel.name, record.wheel.sha256
    record_key, lock_key = folder + name + RECORD, folder + name + LOCK

    def aside(lock: bytes) -> str:
        digest = sha256_of_value([name, sha256, hashlib.sha256(lock).hexdigest()])
        return f"{folder}{NOTES}/records/{digest}.json"

    for _ in range(MAX_ROUNDS):
        standing_record, standing_lock = store.read(record_key), store.read(lock_key)
        head = store.parse(RecordHead, record_key, standing_record) if standing_record else None
        if head and standing_lock and head.belongs_to(sha256, standing_lock):
            return
        if standing_lock and (partner := store.read(aside(standing_lock))):
            store.write(record_key, partner)
            continue
        store.create(aside(lock), record.to_json().encode())
        if standing_record:
            store.delete(record_key)
        if standing_lock:
            store.delete(lock_key)
        store.create(lock_key, lock)
    raise InfrastructureError(
        f"Other jobs keep changing {store.location}{lock_key}.", "Run it again when they have finished."
    )
