"""The lock of the last green run, so that a bad framework nightly need not turn every pull request red."""

from collections.abc import Mapping
from pathlib import Path

from wheelgrid.cache.store import cache_root
from wheelgrid.errors import ConfigError
from wheelgrid.files import copy_atomically, sha256_of_value
from wheelgrid.progress import Notice
from wheelgrid.records import RunSummary
from wheelgrid.request import Planned
from wheelgrid.secrets import without_passwords
from wheelgrid.source.git import Git

LAST_GOOD = "last-good"


def history_folder(environ: Mapping[str, str], checkout: Path, matrix_file: str) -> Path:
    """Clones of one repository share it, so that a pull request's job finds what the nightly job left."""
    if named := environ.get("WHEELGRID_HISTORY"):
        return Path(named).absolute()
    origin = Git(checkout).answer("config", "remote.origin.url") or str(checkout)
    project = without_passwords(origin).rstrip("/").removesuffix(".git")
    return cache_root(environ) / "history" / sha256_of_value([project, matrix_file])[:12]


def last_good_file(planned: Planned) -> Path:
    return history_folder(planned.request.environ, planned.checkout, planned.plan.matrix_file) / "last-good.json"


def find_last_good(planned: Planned) -> Path | None:
    if planned.plan.event == "push":
        raise ConfigError("A push reads nothing that other runs left behind.", "Give --lock a file, or leave it out.")
    if (path := last_good_file(planned)).is_file():
        return path
    planned.request.emit(Notice("No green run has left a lock yet, so the newest versions are locked.", warning=True))
    return None


def keep_if_green(planned: Planned, summary: RunSummary) -> None:
    """Only a run of all its event's cells counts, and never a pull request's."""
    whole = len(summary.cells) == len(planned.plan.cells)
    if whole and summary.status == "passed" and summary.event != "pr" and not planned.request.lock:
        copy_atomically(planned.folder.lock_file, last_good_file(planned))
