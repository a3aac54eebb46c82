"""Finding where a project declares what its build and its tests need."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.imports import DISTRIBUTIONS
from wheelgrid.packages.project import Project, read_project
from wheelgrid.packages.requirements import group_requirements, name_of, read_requirements_file, valid_requirements
from wheelgrid.setup.init.tree import Tree

_REQUIREMENTS_FILE = re.compile(r"([\w.-]*(tests?|ci)/|requirements/)?[\w.-]*\.(txt|in)")


@dataclass(frozen=True)
class Declaration:
    # The matrix key that refers to it, and by what name.
    key: Literal["extras", "groups", "requires-from"]
    name: str
    requirements: tuple[str, ...]
    # False where a line of the file is no requirement, such as a bare git URL.
    readable: bool = True

    def is_for(self, purpose: Literal["test", "build"], package: str) -> bool:
        """Returns whether its name says that it is for tests, or for the build."""
        words = re.findall(r"[a-z]+", self.name.removeprefix(f"{package}/").lower())
        rest = set(words) - {"requirements", "txt", "in", "dev"}
        return bool(rest) and rest <= {purpose, f"{purpose}s", f"{purpose}ing"}


@dataclass(frozen=True)
class Needs:
    # Values for the keys `extras`, `groups` and `requires-from`.
    references: dict[str, list[str]]
    requires: tuple[str, ...]
    # Modules that come from a repository or an sdist, which cannot be locked.
    without_wheel: tuple[str, ...]
    # Modules that no known distribution brings.
    unknown: tuple[str, ...]


def declarations(tree: Tree, package: str, project: Project) -> Iterator[Declaration]:
    """Yields the package's extras, and the dependency groups and requirements files of its folder and of the root."""
    for name, requirements in project.extras.items():
        yield Declaration("extras", name, _with_urls(requirements, project))
    with suppress(ConfigError):
        owner = project if project.groups else read_project(tree.root)
        for name in owner.groups:
            yield Declaration("groups", name, _with_urls(group_requirements(owner.groups, name, owner.folder), owner))
    for name in tree.files:
        inner = name.removeprefix(f"{package}/")
        if "requirements" in inner and _REQUIREMENTS_FILE.fullmatch(inner):
            try:
                yield Declaration("requires-from", name, tuple(read_requirements_file(tree.root / name)))
            except ConfigError:
                yield Declaration("requires-from", name, tuple(valid_requirements(tree.text(name).split("\n"))), False)


def needs_of(
    chosen: Collection[Declaration],
    modules: Collection[str],
    provided: Collection[str],
    others: Collection[Declaration],
) -> Needs:
    """Returns how to install `chosen`, and whatever else brings `modules`, less the distributions in `provided`.

    A module's name is taken for a distribution's only if that is well known, or one of `others` lists it.
    """
    references: dict[str, list[str]] = {}
    requires: list[str] = []
    for declaration in chosen:
        if declaration.readable and all(map(_has_wheel, declaration.requirements)):
            references.setdefault(declaration.key, []).append(declaration.name)
        else:
            requires += [
                text for text in declaration.requirements if _has_wheel(text) and name_of(text) not in provided
            ]
    covered = {*provided, *(name_of(text) for declaration in chosen for text in declaration.requirements)}
    # One URL outweighs a bare name, which on a public index may be anyone's.
    texts = sorted((text for declaration in others for text in declaration.requirements), key=_has_wheel, reverse=True)
    listed = {name_of(text): _has_wheel(text) for text in texts}
    wanted = {module: DISTRIBUTIONS.get(module) or canonicalize_name(module) for module in sorted(modules)}
    missing = {module: name for module, name in wanted.items() if name not in covered}
    requires += [name for module, name in missing.items() if listed.get(name, module in DISTRIBUTIONS)]
    return Needs(
        references,
        tuple(dict.fromkeys(requires)),
        tuple(module for module, name in wanted.items() if name not in provided and listed.get(name) is False),
        tuple(module for module, name in missing.items() if name not in listed and module not in DISTRIBUTIONS),
    )


def _with_urls(requirements: Iterable[str], project: Project) -> tuple[str, ...]:
    return tuple(f"{name_of(text)} @ git+uv:" if name_of(text) in project.from_git else text for text in requirements)


def _has_wheel(requirement: str) -> bool:
    url = Requirement(requirement).url
    return not url or posixpath.splitext(url.partition("#")[0])[1] == ".whl"
