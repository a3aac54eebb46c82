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
    """Makes this process the parent of its orphans, so that even a daemon stays a descendant."""
    with suppress(ImportError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_caller(lifeline: Path) -> None:
    """Ends the job once wheelgrid frees its lock on this file, by choice or by dying."""

    def wait() -> None:
        with suppress(FileNotFoundError), lifeline.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
        end_descendants(os.getpid())
        os._exit(130)

    threading.Thread(target=wait, daemon=True).start()


def end_descendants(ancestor: int) -> None:
    """Kills every process below this one."""
    # A process may start another between the listing and the signal.
    for _ in range(20):
        doomed = living_descendants(ancestor)
        if not doomed:
            return
        for pid in doomed:
            send(pid, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """Signals a process, if it is still there."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def living_descendants(ancestor: int) -> list[int]:
    """The ids of all processes below this one, zombies aside."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found = list(children.get(ancestor, ()))
    for pid in found:
        found += children.get(pid, ())
    return found
