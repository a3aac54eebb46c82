"""The cache folder: sealed entries that survive kills, full disks and concurrent runs."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from wheelgrid.base.errors import CellError, InfrastructureError, disk_full
from wheelgrid.base.files import remove_tree, write_atomically
from wheelgrid.model.event import EventKind

SEAL = ".sealed.json"
SEAL_FORMAT = 1
PUSH_SCOPE = "push"
OPEN_SCOPE = "open"
_FULL_BYTES = 1 << 16


def cache_root(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("WHEELGRID_CACHE") or platformdirs.user_cache_dir("wheelgrid")).expanduser().resolve()


@dataclass(frozen=True)
class Cache:
    """One scope of the cache. A push has a scope of its own, so it never reads what other events wrote."""

    root: Path
    scope: str

    @classmethod
    def for_event(cls, root: Path, event: EventKind) -> "Cache":
        return cls(root, PUSH_SCOPE if event == "push" else OPEN_SCOPE)

    @property
    def readable(self) -> tuple["Cache", ...]:
        return (self,) if self.scope == PUSH_SCOPE else (self, Cache(self.root, PUSH_SCOPE))

    def folder(self, kind: str) -> Path:
        path = self.root / self.scope / kind
        path.mkdir(parents=True, exist_ok=True)
        return path

    def lock(self, subject: str) -> FileLock:
        """Threads and processes take turns at `subject`."""
        return FileLock(self.folder("locks") / subject)

    def find(self, kind: str, key: str) -> Path | None:
        """The entry, if it was finished and none of its files has changed since."""
        for cache in self.readable:
            entry = self.root / cache.scope / kind / key
            if _is_intact(entry):
                with suppress(OSError):
                    os.utime(entry)
                return entry
        return None

    def begin(self, kind: str, key: str) -> Path:
        """An empty entry, which nobody finds until it is sealed. The caller holds a turn."""
        entry = self.folder(kind) / key
        discard(entry)
        entry.mkdir()
        return entry

    def obtain(self, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
        if entry := self.find(kind, key):
            return entry
        with self.lock(f"{kind}-{key}"):
            if entry := self.find(kind, key):
                return entry
            entry = self.begin(kind, key)
            try:
                fill(entry)
                seal(entry)
            except BaseException:
                discard(entry)
                raise
            return entry

    def recall(self, key: str) -> object:
        """A small remembered fact, or None."""
        try:
            return json.loads((self.folder("facts") / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None

    def remember(self, key: str, fact: object) -> None:
        write_atomically(self.folder("facts") / f"{key}.json", json.dumps(fact))

    @contextmanager
    def scratch(self, *, plain_path: bool = False) -> Iterator[Path]:
        """A private folder. With `plain_path` it holds no space or accent, on which build scripts trip."""
        parent = self.folder("work")
        if plain_path and not (str(parent).isascii() and not set(str(parent)) & set(" '\"$:;,()&")):
            parent = Path(tempfile.gettempdir()).resolve()
        # Otherwise gc would take it for what a killed run left behind.
        with self.in_use():
            path = Path(tempfile.mkdtemp(prefix="wheelgrid-", dir=parent))
            try:
                yield path
            except (CellError, InfrastructureError) as error:
                # Many tools do not say why a write failed.
                if shutil.disk_usage(parent).free < _FULL_BYTES:
                    raise disk_full(parent) from error
                raise
            finally:
                remove_tree(path)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """While this is held, gc leaves alone whatever has been used since it was taken."""
        marker = self.root / "active" / uuid.uuid4().hex
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(marker):
                yield
        finally:
            marker.unlink(missing_ok=True)


def seal(entry: Path) -> None:
    files = {}
    for parent, _, names in os.walk(entry):
        for name in names:
            path = f"{parent}/{name}"
            status = os.lstat(path)
            files[path[len(str(entry)) + 1 :]] = (status.st_size, status.st_mtime_ns)
    write_atomically(entry / SEAL, json.dumps({"format": SEAL_FORMAT, "files": files}))


def sealed_sizes(entry: Path) -> dict[str, int]:
    return {name: size for name, (size, _) in json.loads((entry / SEAL).read_bytes())["files"].items()}


def discard(entry: Path) -> None:
    # The seal goes first, so that a kill halfway leaves nothing that looks whole.
    (entry / SEAL).unlink(missing_ok=True)
    remove_tree(entry)


def _is_intact(entry: Path) -> bool:
    try:
        sealed = json.loads((entry / SEAL).read_bytes())
        for name, (size, modified) in sealed["files"].items():
            status = os.lstat(f"{entry}/{name}")
            if (status.st_size, status.st_mtime_ns) != (size, modified):
                return False
        return bool(sealed["format"] == SEAL_FORMAT)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
