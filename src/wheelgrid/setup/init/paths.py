"""Naming a set of test files in few words, so that a suite stays readable and picks up new tests."""

import re
from collections.abc import Collection
from pathlib import Path

from wheelgrid.base.globs import is_test_file, matching
from wheelgrid.setup.init.tree import Tree

_TEST_FOLDER = re.compile(r"(unit_?)?tests?|testing")


def folders_for_tests(name: str) -> list[Path]:
    """Returns the folders above a file that are for tests, the widest first."""
    return [parent for parent in reversed(Path(name).parents) if any(map(_TEST_FOLDER.fullmatch, parent.parts))]


def name_files(tree: Tree, wanted: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the shorter way to write a suite's `paths` and `exclude` for these files."""
    others = {name for name in tree.files if is_test_file(name)} - set(wanted)
    exact = as_folders(wanted, others)
    wide = as_folders(wanted, ())
    exclude = as_folders(matching(wide, others), wanted)
    if len(wide) + len(exclude) < len(exact):
        return wide, exclude
    return exact, ()


def as_folders(wanted: Collection[str], others: Collection[str]) -> tuple[str, ...]:
    """Returns the files, with a test folder standing for its own where it holds none of the `others`."""
    mixed = {parent for name in others for parent in Path(name).parents}

    def widest(name: str) -> str:
        # Given a folder, pytest would pass over a file such as test.py.
        folders = folders_for_tests(name) if is_test_file(name) else []
        return next((folder.as_posix() for folder in folders if folder not in mixed), name)

    return tuple(sorted(set(map(widest, wanted))))
