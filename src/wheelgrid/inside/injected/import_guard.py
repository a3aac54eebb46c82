"""A finder that makes the package come from the wheel, where Python would take it from the checkout."""

from __future__ import annotations

import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any


class Settings:
    """From the .pth file, so that they also hold in a process with an empty environment. All paths are real ones."""

    site = ""
    source = ""
    temporary = ""
    # The wheel's own.
    modules: Sequence[str] = ()
    test_folders: Sequence[str] = ()
    # The checkout's top-level modules that the wheel lacks, each with the places where it lies.
    unshipped: Mapping[str, Sequence[str]] = {}


class _Real:
    """In a class, since pyfakefs replaces a module's globals."""

    open = staticmethod(os.open)
    close = staticmethod(os.close)
    readlink = staticmethod(os.readlink)
    PATH_ONLY = os.O_PATH


# The wheel has asked whether these exist, so it can do without them.
_optional: set[str] = set()


def install(**settings: Any) -> None:
    """Puts the finder first among Python's, also where it is installed already."""
    for name, value in settings.items():
        setattr(Settings, name, value)
    sys.meta_path[:] = [WheelFirst, *(finder for finder in sys.meta_path if finder is not WheelFirst)]


class WheelFirst:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name in Settings.unshipped:
            return _as_for_a_user(name, sys._getframe(1))
        if not is_in_wheel(name):
            return None
        if _is_named_like_tests(name):
            return _test_in_checkout(name)
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "_pytest.pathlib":
            # The file that pytest is about to load; in older versions it has the second name.
            return _in_place_of(name, caller.f_locals.get("module_path") or caller.f_locals.get("path"))
        if name in Settings.modules and _is_shadowed(name, path):
            return _ask_the_others(name, [_folder_for(name, Settings.site)])
        return None


def _is_shadowed(name: str, path: Any) -> bool:
    """Whether another copy comes before the wheel's. One in the temporary folder is a test's own stand-in."""
    found = PathFinder.find_spec(name, path)
    if not found or not found.origin:
        return False
    return not _lies_in(found.origin, Settings.site) and not _lies_in(found.origin, Settings.temporary)


def _test_in_checkout(name: str) -> ModuleSpec | None:
    """Tests that lie inside the package are the checkout's, whether or not the wheel has them too."""
    spec = _ask_the_others(name, [_folder_for(name, root or ".") for root in _search_path()])
    if spec and spec.origin and _belongs_to_suite(spec.origin):
        return spec
    return None


def _ask_the_others(name: str, folders: list[str]) -> ModuleSpec | None:
    """Not PathFinder alone, since pytest's finder rewrites assertions."""
    finders: list[Any] = list(sys.meta_path)
    if WheelFirst in finders:
        del finders[: finders.index(WheelFirst) + 1]
    for finder in finders:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, folders, None)):
            return spec  # type: ignore[no-any-return]
    return None


def _in_place_of(name: str, file: Any) -> ModuleSpec | None:
    """With --import-mode=importlib pytest loads a test's parent packages by path, and takes no spec of another file."""
    if not str(file).endswith(".py") or not _lies_in(str(file), Settings.source) or not _is_shipped(name):
        return None
    return ModuleSpec(name, _WheelsModule(), origin=str(file))  # type: ignore[arg-type]


class _WheelsModule:
    """A loader that hands out what `import` gives."""

    def create_module(self, spec: ModuleSpec) -> Any:
        __import__(spec.name)
        module = sys.modules[spec.name]
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: Any) -> None:
        module.__spec__ = self._own_spec


def _as_for_a_user(name: str, frame: Any) -> ModuleSpec | None:
    """Hides a module of the checkout from the wheel's own imports."""
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        if frame.f_code.co_name == "find_spec" and _is_wheels(frame.f_back):
            _optional.add(name)
        frame = frame.f_back
    if name in _optional or name in sys.builtin_module_names or not _is_wheels(frame):
        return None
    found = PathFinder.find_spec(name)
    if not found:
        return None
    places = [found.origin] if found.origin else list(found.submodule_search_locations or ())
    if not all(any(_lies_in(place, hidden) for hidden in Settings.unshipped[name]) for place in places):
        return None
    elsewhere = [root for root in _search_path() if not _lies_in(root or ".", Settings.source)]
    if installed := PathFinder.find_spec(name, elsewhere):
        return installed
    message = f"No module named {name!r} in the wheel or its requirements, only in the checkout"
    raise ModuleNotFoundError(message, name=name)


def _is_wheels(frame: Any) -> bool:
    return bool(path_in_wheel(str(frame.f_globals.get("__name__")), frame.f_code.co_filename))


def strays(*folders: str) -> Iterator[tuple[str, str, bool]]:
    """Each module of the package that came from these folders: its name, its file, and whether the wheel has it."""
    for name, module in list(sys.modules.items()):
        file = _file_of(module) if isinstance(name, str) and is_in_wheel(name) else None
        if not file or not any(_lies_in(file, folder) for folder in folders):
            continue
        if not (_is_named_like_tests(name) and _belongs_to_suite(file)):
            yield name, _real_path(file), _is_shipped(name)


def _file_of(module: object) -> str | None:
    try:
        # Any ordinary look would load a lazy module.
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


def has_twin_in_wheel(file: str) -> bool:
    """Whether this Python file of the checkout is, by its path, one of the wheel's modules."""
    parts = file.removesuffix(".py").split("/")
    names = (".".join(parts[start:]) for start in range(len(parts)))
    return any(is_in_wheel(name) and not _is_named_like_tests(name) and _is_shipped(name) for name in names)


def is_in_wheel(name: str) -> bool:
    """Whether the module is one of the wheel's, or lies in one of its packages."""
    return any(name == top or name.startswith(f"{top}.") for top in Settings.modules)


def path_in_wheel(name: str, file: str) -> str | None:
    """The file's path in the wheel, if it is the installed file of one of the wheel's modules."""
    if is_in_wheel(name) and _lies_in(file, Settings.site):
        return _real_path(file).removeprefix(f"{Settings.site}/")
    return None


def _is_shipped(name: str) -> bool:
    # By its last part alone, so that no parent need have been imported.
    return PathFinder.find_spec(name.rpartition(".")[2], [_folder_for(name, Settings.site)]) is not None


def _folder_for(name: str, root: str) -> str:
    return "/".join([root, *name.split(".")[:-1]])


def _search_path() -> list[str]:
    return [root for root in sys.path if isinstance(root, str)]


def _is_named_like_tests(name: str) -> bool:
    return any(
        part in ("test", "tests", "conftest") or part.startswith("test_") or part.endswith("_test")
        for part in name.split(".")[1:]
    )


def _belongs_to_suite(file: str) -> bool:
    """It lies in one of the suite's folders, or right above one, as a conftest does."""
    parent = _real_path(file).rpartition("/")[0]
    return any(f"{parent}/".startswith(f"{f}/") or f.startswith(f"{parent}/") for f in Settings.test_folders)


def _lies_in(path: str, real_folder: str) -> bool:
    return f"{_real_path(path)}/".startswith(f"{real_folder}/")


def _real_path(path: str) -> str:
    """Asks the kernel, since os.path goes through functions that a test may have replaced."""
    try:
        descriptor = _Real.open(path, _Real.PATH_ONLY)
        try:
            return _Real.readlink(f"/proc/self/fd/{descriptor}")
        finally:
            _Real.close(descriptor)
    except (OSError, ValueError):
        return path
