"""A checkout's own files, and the package among them."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.files import MAX_TEXT_BYTES
from wheelgrid.model.config.table import read_toml
from wheelgrid.source.git import Git

NATIVE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx", ".pyx")
_ASIDE = re.compile(r"(^|/)(\.[^/]+|third[_-]?party|3rdparty|vendor|extern(al)?|site-packages|examples?|docs?)/")
_TESTS = re.compile(r"(^|/)(tests?|benchmarks?)/")


@dataclass(frozen=True)
class Tree:
    root: Path
    files: tuple[str, ...]

    @classmethod
    def of(cls, checkout: Path) -> "Tree":
        names = Git(checkout).names("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return cls(checkout, tuple(sorted(n for n in set(names) if n.isprintable() and (checkout / n).is_file())))

    def text(self, name: str) -> str:
        with (self.root / name).open("rb") as file:
            return file.read(MAX_TEXT_BYTES).decode("utf-8-sig", errors="replace")

    def under(self, folder: str, *, tests: bool = False) -> list[str]:
        """Without other people's code and examples, and unless asked for, without tests."""
        prefix = "" if folder == "." else f"{folder}/"
        inner = (name.removeprefix(prefix) for name in self.files if name.startswith(prefix))
        return [prefix + name for name in inner if not _ASIDE.search(name) and (tests or not _TESTS.search(name))]

    def setup_scripts(self, folder: str) -> list[str]:
        """The folder's scripts that call setup(), those for CUDA first."""
        scripts = [name for name in self.under(folder) if folder_of(name) == folder and self._is_setup_script(name)]
        return sorted(scripts, key=lambda name: not re.search(r"cuda|gpu", posixpath.basename(name)))

    def find_package(self, given: str | None) -> str:
        if given is not None:
            return self._check_package(given)
        files = self.under(".")
        folders = {folder_of(name) for name in files if self._is_setup_script(name) or self._is_pyproject(name)}
        if not folders:
            raise ConfigError(
                f"{self.root} holds no Python package: no pyproject.toml and no setup.py.",
                "Add one, or name its folder with --package.",
            )
        # The package is the nearest one above the kernels; the root of a workspace holds none of its own.
        for suffixes in (".cu", NATIVE_SUFFIXES):
            if owners := {o for name in files if name.endswith(suffixes) and (o := _nearest(name, folders))}:
                folders = owners
                break
        if len(folders) > 1:
            raise ConfigError(
                f"{self.root} holds several packages: {', '.join(sorted(folders)[:10])}.", "Name one with --package."
            )
        return folders.pop()

    def _check_package(self, given: str) -> str:
        path = (self.root / given).resolve()
        if not path.is_dir() or not path.is_relative_to(self.root):
            raise ConfigError(f"--package: {given} is no folder of {self.root}.", "Write it from the checkout's root.")
        folder = path.relative_to(self.root).as_posix()
        if not ((path / "pyproject.toml").is_file() or (path / "setup.py").is_file() or self.setup_scripts(folder)):
            raise ConfigError(f"--package: {given} has no pyproject.toml and no setup.py.", "Name the folder that has.")
        return folder

    def _is_setup_script(self, name: str) -> bool:
        base = posixpath.basename(name)
        if not re.fullmatch(r".*(setup|build).*\.py", base):
            return False
        return base == "setup.py" or bool(re.search(r"(?m)^\s*(\w+\.)*setup\(", self.text(name)))

    def _is_pyproject(self, name: str) -> bool:
        is_named = posixpath.basename(name) == "pyproject.toml"
        return is_named and bool(read_toml(self.root / name).keys() & {"build-system", "project"})


def folder_of(name: str) -> str:
    return posixpath.dirname(name) or "."


def _nearest(name: str, folders: set[str]) -> str | None:
    return next((parent.as_posix() for parent in Path(name).parents if parent.as_posix() in folders), None)
