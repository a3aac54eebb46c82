"""Installed in a test environment, so that the package comes from the wheel and never from the checkout."""

# This runs at every start of Python, so it does without pathlib.
# ruff: noqa: PTH118, PTH120

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

SITE = os.path.dirname(__file__)
MODULES = [name for name in os.environ.get("WHEELGRID_MODULES", "").split(",") if name]
TEST_FOLDERS = os.environ.get("WHEELGRID_TEST_FOLDERS", "").splitlines()
WAIVED = os.environ.get("WHEELGRID_WAIVED_MODULES", "").splitlines()


class WheelFirst:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in MODULES and "." not in name:
            return PathFinder.find_spec(name, [SITE])
        if "." not in name and not is_in_wheel(name) and _is_asked_by_wheel():
            return _as_for_a_user(name)
        if not is_in_wheel(name) or not _is_named_like_tests(name):
            return None
        # Tests that lie inside the package are the checkout's, whether or not the wheel has them too.
        folders = [os.path.join(root, *name.split(".")[:-1]) for root in sys.path]
        # Through the other finders, since pytest's own rewrites the assertions.
        found = (finder.find_spec(name, folders) for finder in sys.meta_path if finder is not WheelFirst)
        spec = next(filter(None, found), None)
        return spec if spec and spec.origin and _belongs_to_suite(spec.origin) else None


def strays() -> dict[str, str]:
    """The wheel's modules that were loaded from the checkout all the same, with their files."""
    return {
        name: file
        for name, module in list(sys.modules.items())
        if is_in_wheel(name)
        and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and _lies_in(file, os.environ["WHEELGRID_SOURCE"])
        and not (_is_named_like_tests(name) and _belongs_to_suite(file))
    }


def install() -> None:
    """Puts the finder first among Python's, also where it is installed already."""
    sys.meta_path[:] = [WheelFirst, *(finder for finder in sys.meta_path if finder is not WheelFirst)]


def _is_asked_by_wheel() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(SITE) and is_in_wheel(str(frame.f_globals.get("__name__")))


def _as_for_a_user(name: str) -> ModuleSpec | None:
    """Hides the checkout from the wheel's own imports. The tests' modules stay, since a test may name one to load."""
    from fnmatch import fnmatchcase

    source = os.environ["WHEELGRID_SOURCE"]
    found = PathFinder.find_spec(name)
    place = found and (found.origin or next(iter(found.submodule_search_locations or ()), None))
    if not place or not _lies_in(place, source) or any(fnmatchcase(name, glob) for glob in WAIVED):
        return None
    folders = [folder for folder in TEST_FOLDERS if not _lies_in(source, folder)]
    if name in sys.builtin_module_names or _is_named_like_tests(f".{name}") or any(_lies_in(place, f) for f in folders):
        return None
    if installed := PathFinder.find_spec(name, [path for path in sys.path if not _lies_in(path, source)]):
        return installed
    raise ModuleNotFoundError(
        f"No module named {name!r} in the wheel or its requirements, only in the checkout", name=name
    )


def is_in_wheel(name: str) -> bool:
    """Whether the module is one of the wheel's, or lies in one of its packages."""
    return any(name == top or name.startswith(f"{top}.") for top in MODULES)


def _is_named_like_tests(name: str) -> bool:
    return any(
        part in ("test", "tests", "conftest") or part.startswith("test_") or part.endswith("_test")
        for part in name.split(".")[1:]
    )


def _belongs_to_suite(file: str) -> bool:
    """It lies in one of the suite's folders, or right above one, as a conftest does."""
    return any(_lies_in(file, folder) or _lies_in(folder, os.path.dirname(file)) for folder in TEST_FOLDERS)


def _lies_in(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")
