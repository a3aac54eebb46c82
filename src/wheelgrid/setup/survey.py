"""Reading a project for the facts that its first matrix needs."""

import posixpath
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from wheelgrid.base.globs import is_test_file
from wheelgrid.base.imports import DISTRIBUTIONS, imported_by
from wheelgrid.model.config.table import read_toml
from wheelgrid.model.frameworks import Paddle, PyTorch
from wheelgrid.packages.project import read_project
from wheelgrid.setup.tree import NATIVE_SUFFIXES, Tree, folder_of

_USES_GPU = re.compile(r"""(?i)\.(cuda|gpu)\b|["'](cuda|gpu)(:\w*)?["']|CUDAPlace|(^|/|_)(gpu|cuda)(/|_|\.py)""")
_ASKS_FOR_GPU = re.compile(r"is_available\(|is_compiled_with_cuda\(|device_count\(")
_LINKS_LIBRARY = re.compile(r"""(?i)(["']|-l|CUDA::)(cublas(lt)?|cusparse|cusolver|cudnn)\b""")


@dataclass(frozen=True)
class Survey:
    package: str
    setup_script: str | None
    # A distribution's name, and the versions of it that the project accepts.
    framework: str | None
    framework_version: str
    has_kernels: bool
    links_cuda_libraries: bool
    requires_python: str
    build_requires: tuple[str, ...]
    # Folders and files. A file that has tests of both kinds is in both.
    cpu_tests: tuple[str, ...]
    gpu_tests: tuple[str, ...]
    test_requires: tuple[str, ...]
    unknown_imports: tuple[str, ...]


def survey_project(checkout: Path, given_package: str | None) -> Survey:
    tree = Tree.of(checkout)
    package = tree.find_package(given_package)
    files, scripts = tree.under(package), tree.setup_scripts(package)
    if not any(name.endswith(NATIVE_SUFFIXES) for name in files):
        # As with python/setup.py beside csrc/.
        files += [name for name in tree.under(".") if name.endswith(NATIVE_SUFFIXES)]
    project = read_project(checkout / package)
    plain = posixpath.normpath(f"{package}/setup.py")
    other_name = scripts and plain not in scripts and project.backend.startswith("setuptools")
    script = scripts[0] if other_name else plain if plain in scripts else None
    script_text = tree.text(script) if script else ""
    recipe = "\n".join([script_text, *(tree.text(name) for name in files if name.endswith("CMakeLists.txt"))])
    pyproject = read_toml(path) if (path := checkout / package / "pyproject.toml").is_file() else {}
    building, running = _requirements(project.build_requires), _requirements(project.dependencies)
    running += _requirements(_listed_in(script_text, "install_requires"))
    framework, version = _framework(tree, files, script_text, building, running)
    tests = _test_files(tree, package)
    cpu_tests, gpu_tests = _split_by_device(tree, tests)
    for_tests = _requirements(_declared_for_tests(pyproject))
    needed = _imports_of_tests(tree, tests) - {"pytest", "_pytest", _module_of(framework)}
    known = {_name_of(requirement) for requirement in running + for_tests}
    ours = {framework, *Paddle.distributions, canonicalize_name(str(_at(pyproject, "project", "name")))}
    # An extension module has no .py file; only the build's own files name it.
    built = set(re.findall(r"\w+", f"{recipe} {_at(pyproject, 'project', 'name')}".replace("-", "_")))
    unknown = needed - DISTRIBUTIONS.keys() - built
    return Survey(
        package=package,
        setup_script=posixpath.basename(script) if script and other_name else None,
        framework=framework,
        framework_version=version,
        has_kernels=any(name.endswith(".cu") for name in files) or "CUDAExtension(" in script_text,
        links_cuda_libraries=bool(_LINKS_LIBRARY.search(recipe)),
        requires_python=_requires_python(pyproject, script_text),
        build_requires=_undeclared(imported_by([script_text]) - {_module_of(framework)}, map(_name_of, building)),
        cpu_tests=cpu_tests,
        gpu_tests=gpu_tests,
        test_requires=(*(str(r) for r in for_tests if _name_of(r) not in ours), *_undeclared(needed, known)),
        unknown_imports=tuple(sorted(name for name in unknown if canonicalize_name(name) not in known)),
    )


def _framework(
    tree: Tree, files: Sequence[str], script: str, building: list[Requirement], running: list[Requirement]
) -> tuple[str | None, str]:
    """What the build itself uses decides: a package that only calls a framework is not built against it."""
    imported = imported_by([script], optional=True)
    sources = (tree.text(name) for name in files if name.endswith((*NATIVE_SUFFIXES, ".h", ".cuh", ".hpp")))
    included = {name for text in sources for name in re.findall(r'#\s*include\s*[<"](paddle|torch|ATen)/', text)}
    included = {"torch" if name == "ATen" else name for name in included}
    frameworks = (Paddle(), PyTorch())
    required = {f.modules[0] for f in frameworks if any(_name_of(r) in f.distributions for r in building)}
    for evidence in (imported, required, included):
        for framework in (framework for framework in frameworks if framework.modules[0] in evidence):
            named = [r for r in building + running if _name_of(r) in framework.distributions]
            version = SpecifierSet(",".join(str(r.specifier) for r in named if not r.marker))
            return _name_of(named[-1]) if named else framework.distributions[0], str(version)
    return None, ""


def _module_of(framework: str | None) -> str:
    return "paddle" if framework in Paddle.distributions else framework or ""


def _test_files(tree: Tree, package: str) -> list[str]:
    for folder in (package, "."):
        found = [n for n in tree.under(folder, tests=True) if is_test_file(n)]
        if tests := [name for name in found if not re.search(r"(^|/)benchmarks?/", name)]:
            return tests
    return []


def _split_by_device(tree: Tree, tests: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    cpu, gpu = set(), set()
    for name in tests:
        text = tree.text(name)
        uses_gpu = _USES_GPU.search(text) or _USES_GPU.search(name)
        if uses_gpu:
            gpu.add(name)
        if not uses_gpu or (_ASKS_FOR_GPU.search(text) and re.search(r"""(?i)["']cpu["']|_cpu|CPUPlace""", text)):
            cpu.add(name)
    return _as_folders(tree, cpu), _as_folders(tree, gpu)


def _as_folders(tree: Tree, chosen: set[str]) -> tuple[str, ...]:
    """A test folder stands for its files where it holds no others, so that new tests are picked up."""
    others = (name for name in tree.files if is_test_file(name) and name not in chosen)
    mixed = {parent for name in others for parent in Path(name).parents}

    def widest(name: str) -> str:
        folders = (p for p in reversed(Path(name).parents) if p not in mixed and {"test", "tests"} & set(p.parts))
        return next(folders, Path(name)).as_posix()

    return tuple(sorted(set(map(widest, chosen))))


def _imports_of_tests(tree: Tree, tests: Sequence[str]) -> set[str]:
    """Those of the helpers beside and above the tests too, less what the project or Python itself provides."""
    folders = {p.as_posix() for name in tests for p in Path(name).parents if {"test", "tests"} & set(p.parts)}
    helpers = [n for n in tree.files if n.endswith(".py") and folder_of(n) in folders and not is_test_file(n)]
    own = {part for name in tree.files if name.endswith(".py") for part in Path(name).with_suffix("").parts}
    texts = [tree.text(path) for path in (*tests, *helpers)]
    imported = imported_by(texts)
    # PyTorch's test helpers import these without requiring them.
    if any("torch.testing._internal" in text for text in texts):
        imported |= {"expecttest", "numpy"}
    return imported - (own - DISTRIBUTIONS.keys()) - sys.stdlib_module_names


def _declared_for_tests(pyproject: dict[str, Any]) -> list[object]:
    tables = (("project", "optional-dependencies"), ("dependency-groups",))
    groups = (_at(pyproject, *table, name) for table in tables for name in ("test", "tests", "testing"))
    return [item for group in groups if isinstance(group, list) for item in group]


def _requires_python(pyproject: dict[str, Any], script: str) -> str:
    in_script = re.search(r"""python_requires\s*=\s*["']([^"']+)["']""", script)
    return str(_at(pyproject, "project", "requires-python") or (in_script[1] if in_script else ""))


def _listed_in(script: str, keyword: str) -> list[str]:
    listed = re.search(rf"{keyword}\s*=\s*\[([^\]]*)\]", script)
    return re.findall(r"""["']([^"']+)["']""", listed[1]) if listed else []


def _undeclared(modules: set[str], declared: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({DISTRIBUTIONS[name] for name in modules & DISTRIBUTIONS.keys()} - set(declared)))


def _requirements(texts: Iterable[object]) -> list[Requirement]:
    found = []
    for text in (text for text in texts if isinstance(text, str)):
        with suppress(InvalidRequirement):
            found.append(Requirement(text))
    return found


def _name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
