"""Finding a project's tests, what they import, and which suite each belongs in."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from wheelgrid.base.globs import is_test_file, member_matches
from wheelgrid.base.imports import DISTRIBUTIONS, imported_by, parse
from wheelgrid.setup.init.devices import TestCase, cases_in, definitions_in
from wheelgrid.setup.init.tree import Tree, folder_of

_TEST_FOLDER = re.compile(r"(unit_?)?tests?|testing")
_PYTEST_FILES = ("pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


@dataclass(frozen=True)
class GuessedSuite:
    name: str
    paths: tuple[str, ...]
    gpus: int
    exclude: tuple[str, ...] = ()
    # Its files are programs, with no test functions for pytest to find.
    scripts: bool = False


def find_tests(tree: Tree, package: str, modules: Collection[str]) -> list[str]:
    """Returns the package's test files. `modules` are names that it may be imported by."""
    for folder in dict.fromkeys(path.as_posix() for path in (Path(package), *Path(package).parents)):
        patterns = ["test.py", "tests.py", *_setting(tree, folder, "python_files")]
        files = [name for name in tree.under(folder, tests=True) if not re.search(r"(^|/)benchmarks?/", name)]
        tests = [name for name in files if is_test_file(name) or any(member_matches(name, p) for p in patterns)]
        # Outside a folder for tests, test.py is as often a program that evaluates a model.
        tests = [n for n in tests if _test_folders(n) or re.search(r"\bdef test|\bassert", tree.text(n))]
        places = [Path(folder, place) for place in _setting(tree, folder, "testpaths")]
        tests = [name for name in tests if any(map(Path(name).is_relative_to, places))] or tests
        # A folder that is a package itself has tests of its own, which need not concern this one.
        if folder != package and tree.is_package(folder):
            tests = [name for name in tests if imported_by([tree.text(name)], optional=True) & set(modules)]
        if tests:
            return tests
    return []


def _setting(tree: Tree, folder: str, key: str) -> list[str]:
    texts = (tree.text(name) for base in _PYTEST_FILES if (name := Path(folder, base).as_posix()) in tree.files)
    values = (match[1] for text in texts if (match := re.search(rf"(?m)^{key}\s*=((?:.|\n[ \t]+)*)", text)))
    return re.findall(r"[\w*?./-]+", re.sub(r"#.*", "", next(values, "")))


def _test_folders(name: str) -> list[Path]:
    """The folders above a file that are for tests, the widest first."""
    return [parent for parent in reversed(Path(name).parents) if any(map(_TEST_FOLDER.fullmatch, parent.parts))]


def _helpers(tree: Tree, tests: Sequence[str]) -> list[str]:
    """The files beside and above the tests that they may use, and a package's own testing.py."""
    above = {parent.as_posix() for name in tests for parent in Path(name).parents}
    beside = {folder.as_posix() for name in tests for folder in _test_folders(name)}
    lines = (line for name in tests for line in tree.text(name).splitlines() if "import " in line)
    words = set(re.findall(r"\w+", " ".join(lines)))

    def is_helper(name: str) -> bool:
        path = Path(name)
        if path.name == "conftest.py":
            return folder_of(name) in above
        near = folder_of(name) in beside or "test" in path.stem
        return near and name not in tests and (path.stem in words or path.stem == "__init__")

    return [name for name in tree.files if name.endswith(".py") and is_helper(name)]


def imports_of_tests(tree: Tree, tests: Sequence[str]) -> set[str]:
    """Returns the top modules that tests and their helpers import, less those of the project and of Python."""
    own = {part for name in tree.files if name.endswith(".py") for part in Path(name).with_suffix("").parts}
    texts = [tree.text(path) for path in (*tests, *_helpers(tree, tests))]
    imported = imported_by(texts)
    # PyTorch's test helpers import these without requiring them, as Tensor.numpy() does.
    if any("torch.testing._internal" in text for text in texts):
        imported |= {"expecttest", "numpy"}
    if any(".numpy()" in text for text in texts):
        imported.add("numpy")
    return imported - (own - DISTRIBUTIONS.keys()) - sys.stdlib_module_names - {"pytest", "_pytest"}


def guess_suites(tree: Tree, tests: Sequence[str], blocked: Collection[str]) -> list[GuessedSuite]:
    """Returns the suites, none of them empty. Files that import a module of `blocked` stay out of the one for CPUs.

    If any test can use a GPU, all of them run on one: a test may reach the GPU in ways that its code does not show.
    """
    shared = definitions_in(parse(tree.text(name)) for name in _helpers(tree, tests))
    cases = {name: cases_in(name, parse(tree.text(name)), shared) for name in tests}
    scripts = {name: found[0] for name, found in cases.items() if found[0].id == name and parse(tree.text(name)).body}
    cases = {name: found for name, found in cases.items() if name not in scripts}
    has_gpu_tests = any(case.can_use_gpu for found in cases.values() for case in found)
    stuck = {name for name in cases if has_gpu_tests and imported_by([tree.text(name)]) & set(blocked)}
    on_cpu = [path for name in cases.keys() - stuck for path in _without_gpu(name, cases[name])]
    suites = [GuessedSuite("cpu", _as_folders(tree, on_cpu), 0)]
    if has_gpu_tests:
        several = {name: most for name, found in cases.items() if (most := max(case.gpus for case in found)) > 1}
        only_several = {name for name in several if not _passes_on_one_gpu(cases[name])}
        paths = _as_folders(tree, cases) if cases.keys() - only_several else ()
        exclude = tuple(sorted(only_several - set(paths)))
        suites += [
            GuessedSuite("gpu", tuple(path for path in paths if path not in only_several), 1, exclude),
            GuessedSuite("multi-gpu", tuple(sorted(several)), max(several.values(), default=0)),
        ]
    for name, on_gpu in (("scripts", False), ("gpu-scripts", True)):
        chosen = {path: case.gpus * on_gpu for path, case in scripts.items() if case.can_use_gpu == on_gpu}
        suites.append(GuessedSuite(name, tuple(chosen), max(chosen.values(), default=0), scripts=True))
    return [suite for suite in suites if suite.paths]


def _without_gpu(name: str, cases: Sequence[TestCase]) -> list[str]:
    """The file, or if some of its tests would fail, the ids of those that pass."""
    passing = [case.id for case in cases if case.runs_without_gpu]
    return passing if not passing or any(case.insists for case in cases) else [name]


def _passes_on_one_gpu(cases: Sequence[TestCase]) -> bool:
    return any(case.gpus == 1 for case in cases) and not any(case.gpus > 1 and case.insists for case in cases)


def _as_folders(tree: Tree, chosen: Collection[str]) -> tuple[str, ...]:
    """A test folder stands for its files where it holds no others, so that new tests are picked up."""
    wanted = set(chosen)
    others = [name for name in tree.files if is_test_file(name) and name not in wanted]
    mixed = {parent for name in others for parent in Path(name).parents}

    def widest(name: str) -> str:
        # Given a folder, pytest would pass over a file such as test.py.
        folders = _test_folders(name) if is_test_file(name) else []
        return next((folder.as_posix() for folder in folders if folder not in mixed), name)

    return tuple(sorted(set(map(widest, chosen))))
