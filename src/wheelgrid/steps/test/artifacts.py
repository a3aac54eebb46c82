"""Keeping the files that a suite's tests write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from wheelgrid.base.files import plain_files_in, remove_tree, replacing
from wheelgrid.base.globs import matching
from wheelgrid.base.secrets import Redactor

_LONGEST_LINE = 1 << 20


@contextmanager
def keeping_artifacts(globs: Sequence[str], source: Path, target: Path, redact: Redactor) -> Iterator[None]:
    """Copies the matching files that the block writes, whether or not it raises, with secrets blanked out."""

    def stamps() -> dict[str, int]:
        names = matching(globs, plain_files_in(source)) if globs else ()
        return {name: (source / name).stat().st_mtime_ns for name in names if not name.startswith(".git/")}

    remove_tree(target)
    before = stamps()
    try:
        yield
    finally:
        for name, _ in stamps().items() - before.items():
            with (source / name).open("rb") as file, replacing(target / name) as path, path.open("wb") as copy:
                while line := file.readline(_LONGEST_LINE):
                    for secret in (value.encode(errors="replace") for value in redact.values):
                        line = line.replace(secret, b"*" * len(secret))
                    copy.write(line)
