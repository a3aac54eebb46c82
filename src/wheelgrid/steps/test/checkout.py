"""Which of the checkout's modules the tests can reach by accident, though a user has only the wheel."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from wheelgrid.base.globs import is_test_file


def unshipped_modules(
    files: Sequence[str], modules: Sequence[str], test_paths: Sequence[str], waived: Sequence[str]
) -> dict[str, list[str]]:
    """The top-level names in the checkout's root and beside the package that the wheel lacks, each with its places.

    pytest often puts those folders on sys.path. Any other is there because a test or the package asked for it. The
    tests' own modules are left out too, since a test may name one for the package to load.
    """
    tops = {module.partition(".")[0] for module in modules}
    sources = [file for file in files if file.endswith(".py")]
    test_folders = {_folder_of(path) for path in test_paths} - {"."}
    places = {
        root + file.removeprefix(root).partition("/")[0]
        for root in _roots(sources, tops)
        for file in sources
        if file.startswith(root)
    }
    found = defaultdict(list)
    for place in sorted(places):
        name = posixpath.basename(place).removesuffix(".py")
        is_tests = name in ("test", "tests", "conftest") or is_test_file(f"{name}.py")
        is_suites = any(_is_within(place, folder) or _is_within(folder, place) for folder in test_folders)
        is_waived = any(fnmatchcase(name, glob) for glob in waived)
        if name.isidentifier() and name not in tops and not (is_tests or is_suites or is_waived):
            found[name].append(place)
    return dict(found)


def _roots(sources: Sequence[str], tops: set[str]) -> set[str]:
    """The checkout's root, and each folder that holds one of the wheel's packages, as a prefix of paths."""
    roots = {""}
    for file in sources:
        parts = file.removesuffix(".py").split("/")
        depths = [depth for depth, part in enumerate(parts) if part in tops]
        roots.update("".join(f"{part}/" for part in parts[:depth]) for depth in depths)
    return roots


def _folder_of(test_path: str) -> str:
    path = test_path.partition("::")[0]
    while path.endswith(".py") or "*" in path or "?" in path:
        path = posixpath.dirname(path)
    return path or "."


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
