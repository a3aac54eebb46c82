"""The checkout's files, by the paths that they would have in the wheel."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

_SAMPLED_FILES = 50


class Checkout:
    """`installed` are the wheel's Python files. They show which folder each of its packages came from."""

    def __init__(self, files: Sequence[str], package_path: str, installed: Iterable[str]) -> None:
        self._files = set(files)
        self._folders = folders_of(files)
        self._code_folders = folders_of(path for path in files if path.endswith(".py"))
        package_path = posixpath.normpath(f"/{package_path}").lstrip("/")
        by_name = defaultdict(list)
        for path in files:
            if path.endswith(".py"):
                by_name[posixpath.basename(path)].append(f"/{path}")
        packages = defaultdict(list)
        for path in installed:
            top, _, rest = path.partition("/")
            packages[top].append(f"/{rest}")
        self._origins: dict[str, str] = {}
        for top, rests in packages.items():
            votes = Counter(
                path[1 : -len(rest)]
                for rest in rests[:_SAMPLED_FILES]
                for path in by_name[posixpath.basename(rest)]
                if path.endswith(rest)
            )
            # Every package has an __init__.py, so a folder of another name must agree on more.
            ranks = {
                (posixpath.basename(folder) == top, count, folder.startswith(package_path), -len(folder)): folder
                for folder, count in votes.items()
                if posixpath.basename(folder) == top or count > max(1, len(rests[:_SAMPLED_FILES]) / 2)
            }
            if ranks:
                self._origins[top] = ranks[max(ranks)]
        parents = map(posixpath.dirname, self._origins.values())
        self._roots = list(dict.fromkeys([*parents, package_path, posixpath.join(package_path, "src"), "", "src"]))

    def find(self, installed: str) -> str | None:
        """Returns the file or folder that would be installed at this path."""
        return next((path for path in self._places(installed) if path in self._files or path in self._folders), None)

    def find_module(self, module: str) -> str | None:
        """Returns the module's file or folder. A bare top folder is no module: it may be `docs` or `cuda`."""
        for path in self._places(module.replace(".", "/")):
            if f"{path}/__init__.py" in self._files or ("." in module and path in self._code_folders):
                return f"{path}/"
            if f"{path}.py" in self._files:
                return f"{path}.py"
        return None

    def subpackages(self) -> Iterator[tuple[str, str]]:
        """Yields each package inside one of the wheel's: where it would be installed, and its folder."""
        folders = sorted(folder for folder in self._code_folders if f"{folder}/__init__.py" in self._files)
        for top, origin in self._origins.items():
            yield from ((top + f.removeprefix(origin), f) for f in folders if f.startswith(f"{origin}/"))

    def _places(self, installed: str) -> list[str]:
        top, slash, rest = installed.partition("/")
        if top in self._origins:
            return [f"{self._origins[top]}{slash}{rest}".lstrip("/")]
        return [posixpath.join(root, installed) for root in self._roots]


def folders_of(paths: Iterable[str]) -> set[str]:
    """Returns every folder that holds one of the paths, at any depth."""
    folders = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders
