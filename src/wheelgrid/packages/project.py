"""What the package itself says that it needs."""

import ast
import configparser
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.imports import imports_in, parse
from wheelgrid.model.config.settings import CellSettings, Stage, Suite
from wheelgrid.model.config.table import read_toml
from wheelgrid.model.frameworks import framework_named

_SETUPTOOLS = "setuptools.build_meta:__legacy__"
# Programs that a matrix's command calls by name, and the package that brings each.
_CALLED = {r"\buv ": "uv", r"\bpip3? ": "pip", r"-m build\b": "build"}
# Modules that set-up scripts often import without declaring them, and the packages that bring each.
_IMPORTED = {
    "Cython": ("cython",),
    "numpy": ("numpy",),
    "packaging": ("packaging",),
    "pkg_resources": ("setuptools<81",),
    "psutil": ("psutil",),
    "pybind11": ("pybind11",),
    "setuptools_scm": ("setuptools-scm",),
    "skbuild": ("scikit-build", "cmake", "ninja"),
}
_SCIKIT_BUILD_PROVIDERS = {"setuptools_scm": "setuptools-scm", "fancy_pypi_readme": "hatch-fancy-pypi-readme"}


@dataclass(frozen=True)
class Project:
    folder: Path
    backend: str = _SETUPTOOLS
    backend_path: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ("setuptools", "wheel")
    declares_build_requires: bool = False
    # What the backend would ask for only once the build has begun, after the lock.
    backend_requires: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()


def read_project(folder: Path) -> Project:
    path = folder / "pyproject.toml"
    if not path.is_file():
        return Project(folder)
    data = read_toml(path)
    try:
        system = data.get("build-system", {})
        backend = str(system.get("build-backend", _SETUPTOOLS))
        project = Project(
            folder,
            backend,
            tuple(system.get("backend-path", ())),
            tuple(system.get("requires", Project.build_requires)),
            "requires" in system,
            _backend_requires(backend, data),
            tuple(data.get("project", {}).get("dependencies", ())),
        )
        for text in (*project.build_requires, *project.backend_requires, *project.dependencies):
            Requirement(text)
    except (InvalidRequirement, AttributeError, TypeError) as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(f"{path}: its requirements cannot be read: {problem}.", "Correct them.") from error
    return project


def _backend_requires(backend: str, pyproject: dict[str, Any]) -> tuple[str, ...]:
    if backend.startswith("mesonpy"):
        return ("ninja", "patchelf")
    if not backend.startswith("scikit_build_core"):
        return ()
    table = pyproject.get("tool", {}).get("scikit-build", {})
    providers = [str(field.get("provider")).rpartition(".")[2] for field in table.get("metadata", {}).values()]
    plugins = [package for provider, package in _SCIKIT_BUILD_PROVIDERS.items() if provider in providers]
    # scikit-build-core fills in {root:uri} itself; such a folder cannot be locked.
    asked = [text for text in table.get("build", {}).get("requires", ()) if "{" not in text]
    return (f"cmake{_cmake_specifier(table)}", "ninja", *plugins, *asked)


def _cmake_specifier(table: dict[str, Any]) -> str:
    version = str(table.get("cmake", {}).get("version", ""))
    return "" if version == "CMakeLists.txt" else version


def build_requirements(settings: CellSettings, project: Project) -> tuple[str, ...]:
    build, script = settings.build, settings.package.setup_script
    requirements = [
        *project.build_requires,
        *project.backend_requires,
        *build.requires,
        *framework_named(settings.framework.package).build_tools,
        *_called_by(build, build.command),
    ]
    if script or project.backend.startswith("setuptools"):
        requirements += ["setuptools", *_setuptools_requires(project, script)]
    return tuple(requirements)


def _setuptools_requires(project: Project, script: str | None) -> Iterator[str]:
    """Read, not run: the lock runs no code of the package. What cannot be read is left for the build to report."""
    declared: list[str] = []
    with suppress(configparser.Error, ValueError):
        config = configparser.ConfigParser(interpolation=None)
        config.read(project.folder / "setup.cfg", encoding="utf-8")
        declared += config.get("options", "setup_requires").splitlines()
    path = project.folder / (script or "setup.py")
    syntax = parse(path.read_bytes() if path.is_file() else b"")
    for node in ast.walk(syntax):
        if isinstance(node, ast.keyword) and node.arg == "setup_requires":
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
                declared += value.splitlines() if isinstance(value, str) else map(str, value)
    if script or not project.declares_build_requires:
        declared += [package for module in imports_in(syntax, optional=True) for package in _IMPORTED.get(module, ())]
    for text in declared:
        with suppress(InvalidRequirement):
            yield str(Requirement(text))


def suite_requirements(suite: Suite, project: Project) -> tuple[str, ...]:
    coverage = ["coverage>=7.10"] if suite.coverage else []
    tools = ("pytest", "pytest-xdist", *coverage, *_called_by(suite, suite.command))
    return (*tools, *suite.requires, *project.dependencies)


def _called_by(stage: Stage, command: str | None) -> list[str]:
    commands = "\n".join((*stage.before, command or ""))
    return [package for pattern, package in _CALLED.items() if re.search(pattern, commands)]
