"""The files beside a published wheel: its metadata, and the record and lock that replay it."""

import hashlib

from wheelgrid.model.records import Sha256, Source
from wheelgrid.model.stored import Document, Value

METADATA, RECORD, LOCK = ".metadata", ".cell.json", ".lock.json"
SUFFIXES = (METADATA, RECORD, LOCK)


class _Wheel(Value):
    sha256: Sha256
    inputs: dict[str, str] = {}


class RecordHead(Document):
    """As much of a record as ties it to a wheel, its inputs and a lock. The rest may be another wheelgrid's."""

    wheel: _Wheel
    lock_sha256: Sha256
    source: Source

    def belongs_to(self, wheel_sha256: str, lock: bytes) -> bool:
        """Returns whether this is the record of that wheel and lock."""
        return (self.wheel.sha256, self.lock_sha256) == (wheel_sha256, hashlib.sha256(lock).hexdigest())
