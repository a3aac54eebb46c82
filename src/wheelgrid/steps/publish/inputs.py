"""Comparing the inputs of a wheel with those of the published wheel of the same name."""

import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from wheelgrid.base.errors import CellError
from wheelgrid.model.inputs import FILES, INCIDENTAL, VERSION, declared_inputs, differing, digests, source_inputs
from wheelgrid.model.records import CellRecord, Lock, Source
from wheelgrid.source.copy import copy_source
from wheelgrid.source.git import Git
from wheelgrid.source.inputs import digest_of_inputs
from wheelgrid.steps.publish.sidecars import Sidecars
from wheelgrid.storage.sidecars import RecordHead


class InputsComparison:
    def __init__(self, checkout: Path, lock: bytes, matrix_file: str) -> None:
        self._git, self._lock = Git(checkout), lock
        # Cells share their source, which goes in as JSON to be hashable.
        self._files = cache(partial(_digest_in_git, checkout, matrix_file=matrix_file))

    def differences(self, mine: CellRecord, published: Sidecars, origin: str) -> list[str]:
        """Returns the names of the inputs that differ. `origin` names the published record in errors."""
        assert mine.wheel
        text = published.record.decode(errors="replace")
        theirs = RecordHead.from_json(text, origin)
        old, new = theirs.wheel.inputs, mine.wheel.inputs
        if not (old and new):
            old = _recorded_inputs(CellRecord.from_json(text, origin), published.lock, origin)
            new = _recorded_inputs(mine, self._lock, "lock.json")
        names = [name for name in differing(old, new) if name not in INCIDENTAL]
        globs = mine.settings.package.inputs
        if not globs or (FILES in new and FILES not in names):
            return names
        # The published wheel may be from before package.inputs was set or edited, so git decides.
        whole = {FILES, *source_inputs(mine.source)} | (set() if FILES in old else {VERSION})
        names = [name for name in names if name not in whole]
        if self._git.commit_of(theirs.source.commit):
            with suppress(CellError):
                before, now = (self._files(source.model_dump_json(), globs) for source in (theirs.source, mine.source))
                return names if before == now else [FILES, *names]
        return [f"{FILES} (this clone cannot show them at {theirs.source.commit[:12]}; fetch its history)", *names]


def _recorded_inputs(record: CellRecord, lock: bytes, origin: str) -> dict[str, str]:
    """Those that a record of release 0.1 shows. It says nothing of the runner's variables or a host's compilers."""
    locked = Lock.from_json(lock.decode(errors="replace"), origin).cells.get(record.id)
    packages = [pin.sha256 for pin in locked.build.packages] if locked and locked.build else []
    image = locked.build.image if locked and locked.build and record.settings.build.image else None
    framework = record.framework.sha256 if record.framework else None
    declared = declared_inputs(record.settings, record.branch, framework, packages)
    return digests({**source_inputs(record.source), **declared, "image": image})


def _digest_in_git(checkout: Path, source: str, globs: tuple[str, ...], matrix_file: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        copy_source(checkout, Source.model_validate_json(source), Path(scratch, "no patch"), Path(scratch, "source"))
        return digest_of_inputs(Path(scratch, "source"), globs, matrix_file)
