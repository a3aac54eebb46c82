"""A folder that holds the wheel which another is compared with, and a note on what it is."""

from pathlib import Path

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.files import copy_atomically, remove, sha256_of_file
from wheelgrid.model.records import FileName, Sha256
from wheelgrid.model.stored import Document

# In a cell's folder.
BASE_FOLDER = "base"
_NOTE = "base.json"


class BaseWheel(Document):
    name: FileName
    sha256: Sha256
    # Such as "base 0558d8d123 (from the cache)".
    what: str


def keep_base(wheel: Path, what: str, folder: Path) -> BaseWheel:
    """Makes the folder hold this wheel and nothing else."""
    if wheel.parent != folder:
        copy_atomically(wheel, folder / wheel.name)
    base = BaseWheel(name=wheel.name, sha256=sha256_of_file(folder / wheel.name), what=what)
    base.write(folder / _NOTE)
    for path in folder.iterdir():
        if path.name not in (wheel.name, _NOTE):
            remove(path)
    return base


def read_base(folder: Path) -> BaseWheel | None:
    """Returns the folder's note, or None where the wheel is missing or altered."""
    try:
        base = BaseWheel.read(folder / _NOTE)
        return base if sha256_of_file(folder / base.name) == base.sha256 else None
    except (ConfigError, OSError):
        return None
