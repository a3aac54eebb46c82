"""Reading, hashing and safely writing files."""

import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import webencodings

from wheelgrid.base.errors import ConfigError

MAX_TEXT_BYTES = 1_000_000


def read_user_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The text of a file that a person saved, whatever its byte-order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise ConfigError(f"{path} is larger than the limit of {limit // 1_000_000} MB.", "Check the path.")
        return re.sub(r"\r\n?", "\n", webencodings.decode(data, "utf-8", "strict")[0])
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text.", "Save it as UTF-8.") from error


def sha256_of_file(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_value(value: object) -> str:
    """A digest of anything JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` if the block succeeds, so readers never see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that readers see all of it or none."""
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def copy_atomically(source: Path, path: Path) -> None:
    """Copies a file so that readers see all of it or none."""
    with replacing(path) as temporary:
        shutil.copyfile(source, temporary)


def remove_tree(path: Path) -> None:
    """Remove a folder, even where a build took away its own write permission."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    with suppress(OSError):
                        folder.chmod(stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=True)


def remove(path: Path) -> None:
    """Removes a file, link or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)


def plain_files_in(folder: Path) -> list[str]:
    """The paths of the regular files under a folder, from it. No link is followed or listed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file() and not path.is_symlink())
