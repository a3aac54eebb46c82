"""What the package itself says that it needs."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from wheelgrid.config.settings import CellSettings, Stage, Suite
from wheelgrid.config.table import read_toml
from wheelgrid.errors import ConfigError

_SETUPTOOLS = "setuptools.build_meta:__legacy__"
# Programs that a matrix's command calls by name, and the package that brings each.
_CALLED = {r"\buv ": "uv", r"\bpip3? ": "pip", r"-m build\b": "build"}


@dataclass(frozen=True)
class Project:
    backend: str = _SETUPTOOLS
    backend_path: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ("setuptools", "wheel")
    dependencies: tuple[str, ...] = ()


def read_project(folder: Path) -> Project:
    path = folder / "pyproject.toml"
    if not path.is_file():
        return Project()
    data = read_toml(path)
    try:
        system = data.get("build-system", {})
        project = Project(
            str(system.get("build-backend", _SETUPTOOLS)),
            tuple(system.get("backend-path", ())),
            tuple(system.get("requires", Project.build_requires)),
            tuple(data.get("project", {}).get("dependencies", ())),
        )
        for text in project.build_requires + project.dependencies:
            Requirement(text)
    except (InvalidRequirement, AttributeError, TypeError) as error:
        problem = str(error).splitlines()[0]
        raise ConfigError(f"{path}: its requirements cannot be read: {problem}.", "Correct them.") from error
    return project


def build_requirements(settings: CellSettings, project: Project) -> tuple[str, ...]:
    build = settings.build
    # These backends would ask for their tools only once the build has begun, after the lock.
    late = {"scikit_build_core": ("cmake", "ninja"), "mesonpy": ("ninja", "patchelf")}
    tools = late.get(project.backend.split(".")[0], ())
    setuptools = ("setuptools",) if project.backend == _SETUPTOOLS or settings.package.setup_script else ()
    return (*project.build_requires, *build.requires, *tools, *setuptools, *_called_by(build, build.command))


def suite_requirements(suite: Suite, project: Project) -> tuple[str, ...]:
    parallel = suite.workers > 1 and suite.isolate != "file" and not suite.command
    xdist = parallel or any(re.match(r"-n|--numprocesses", argument) for argument in suite.args)
    extras = {"pytest-xdist": xdist, "coverage>=7.10": suite.coverage}
    tools = (
        "pytest",
        *(name for name, needed in extras.items() if needed),
        *_called_by(suite, suite.command),
    )
    return (*tools, *suite.requires, *project.dependencies)


def _called_by(stage: Stage, command: str | None) -> list[str]:
    commands = "\n".join((*stage.before, command or ""))
    return [package for pattern, package in _CALLED.items() if re.search(pattern, commands)]
