"""Making sure that no process outlives its job."""

from __future__ import annotations

import fcntl
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """So that even a daemon that a build starts stays a descendant."""
    with suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_caller(lifeline: Path) -> None:
    """wheelgrid holds a lock on this file for as long as it lives and wants the job."""

    def wait() -> None:
        with suppress(FileNotFoundError), lifeline.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        end_descendants(os.getpid())
        os._exit(130)

    threading.Thread(target=wait, daemon=True).start()


def end_descendants(ancestor: int) -> None:
    # A process may start another between the listing and the signal.
    for _ in range(20):
        doomed = living_descendants(ancestor)
        if not doomed:
            return
        for pid in doomed:
            send(pid, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def living_descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            with suppress(OSError, ValueError):
                state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
                if state != b"Z":
                    children.setdefault(int(parent), []).append(int(folder.name))
    found = list(children.get(ancestor, ()))
    for pid in found:
        found += children.get(pid, ())
    return found
