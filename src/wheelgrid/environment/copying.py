"""Running cp, which is three times as quick as shutil and can share blocks."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from wheelgrid.base.errors import InfrastructureError, StoppedError


def run_cp(arguments: Sequence[str | Path], cwd: Path | None = None) -> None:
    """Copies files into an environment, or raises with the cause."""
    ended = subprocess.run(["cp", *arguments], cwd=cwd, capture_output=True)
    # A terminal's Ctrl-C reaches cp too, which may end before our own handler has run.
    if ended.returncode == -signal.SIGINT:
        raise StoppedError
    if ended.returncode:
        cause = os.fsdecode(ended.stderr).partition("\n")[0] or f"cp ended with status {ended.returncode}."
        raise InfrastructureError(f"Cannot fill the environment: {cause}", "Check the disk's free space.")
