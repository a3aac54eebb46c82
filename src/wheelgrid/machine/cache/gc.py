"""Trimming the cache to a size, least recently used first."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from wheelgrid.machine.cache.store import OPEN_SCOPE, PUSH_SCOPE, discard

_ENTRY_KINDS = ("downloads", "partial", "unpacked", "toolchains", "wheels", "facts", "audit", "seeds")


@dataclass(frozen=True)
class Trimmed:
    freed: int
    left: int


@dataclass(frozen=True, order=True)
class _Item:
    used: float
    size: int
    path: Path


def trim(root: Path, size: int) -> Trimmed:
    """Never takes what a live run has used, or the latest run folder of a checkout."""
    busy_since = _earliest_live_run(root)
    # Work folders that no live run can own are left over from a kill.
    leftovers = [item for item in map(_measure, root.glob("*/work/*")) if item.used < busy_since]
    items = sorted(map(_measure, _removable(root)))
    left = sum(item.size for item in items)
    doomed = []
    for item in items:
        if left > size and item.used < busy_since:
            doomed.append(item)
            left -= item.size
    for item in leftovers + doomed:
        if item.path.is_dir() and not item.path.is_symlink():
            discard(item.path)
        else:
            item.path.unlink(missing_ok=True)
    return Trimmed(sum(item.size for item in leftovers + doomed), left)


def _earliest_live_run(root: Path) -> float:
    starts = [time.time()]
    for marker in root.glob("active/*"):
        try:
            # File times are coarser than the clock, and taking the lock would renew this one.
            started = marker.stat().st_mtime - 1
            with FileLock(marker, timeout=0):
                marker.unlink(missing_ok=True)
        except Timeout:
            starts.append(started)
        except FileNotFoundError:
            continue
    return min(starts)


def _removable(root: Path) -> Iterator[Path]:
    for scope in (root / OPEN_SCOPE, root / PUSH_SCOPE):
        for kind in _ENTRY_KINDS:
            yield from scope.glob(f"{kind}/*")
        yield from scope.glob("uv")
        # ccache copes with losing any one of its files.
        yield from (path for path in scope.glob("objects/?/**/*") if path.is_file())
    for runs in root.glob("runs/*"):
        yield from sorted(path for path in runs.iterdir() if path.is_dir())[:-1]


def _measure(path: Path) -> _Item:
    files = [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
    size, used = 0, 0.0
    for file in (path, *files):
        with suppress(FileNotFoundError):
            status = file.lstat()
            size += status.st_size
            used = max(used, status.st_mtime)
    return _Item(used, size, path)
