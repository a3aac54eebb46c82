"""Ending a build that takes too long."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..processes import end_descendants, living_descendants
from ..workspace import ProblemError


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Kills all that the job started once `seconds` have passed, and raises a problem that names what was running."""
    running: list[str] = []
    expired, done = threading.Event(), threading.Event()

    def watch() -> None:
        if not done.wait(min(seconds, threading.TIMEOUT_MAX)):
            running.extend(_innermost_commands())
            expired.set()
        # Again and again, since the time may run out between two commands.
        while not done.is_set():
            end_descendants(os.getpid())
            done.wait(0.2)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except ProblemError:
        if not expired.is_set():
            raise
    finally:
        done.set()
    if expired.is_set():
        raise ProblemError(
            f"The build was stopped after {seconds} s. Still running: {'; '.join(running[:3]) or 'nothing'}\n"
            "If it is only slow, raise build.timeout. If it hangs, replay the cell with --shell."
        )


def _innermost_commands() -> Iterator[str]:
    """The processes that the others wait for. A compiler's command is long, so it is cut down to its source file."""
    for pid in living_descendants(os.getpid()):
        with suppress(OSError):
            if not living_descendants(pid):
                program, *words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
                sources = [word for word in words if word.endswith((".c", ".cc", ".cpp", ".cxx", ".cu"))]
                shown = sources[:1] if sources and len(" ".join(words)) > 100 else words
                yield " ".join(" ".join([Path(program).name, *shown]).split())[:160]
