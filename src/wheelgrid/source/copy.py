"""A private copy of the planned source, with its git data and submodules."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from wheelgrid.errors import CellError
from wheelgrid.files import sha256_of_file, sha256_of_value
from wheelgrid.globs import matching
from wheelgrid.records import Source
from wheelgrid.source.git import Git

# The user's own git settings, such as autocrlf, must not change the bytes.
_PRISTINE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def check_submodules(source: Source, optional: Sequence[str]) -> None:
    excused = matching(optional, source.missing_submodules)
    for path in (path for path in source.missing_submodules if path not in excused):
        raise CellError(f"The submodule {path} was never checked out.", "Run: git submodule update --init --recursive")


def copy_source(checkout: Path, source: Source, patch: Path, target: Path) -> None:
    """The commit and patch decide what is copied, whatever the working tree holds by now."""
    git = _clone(checkout, source.commit, target)
    if source.branch:
        git.run("update-ref", f"refs/heads/{source.branch}", source.commit)
        git.run("symbolic-ref", "HEAD", f"refs/heads/{source.branch}")
    # A tag that came later would change the version.
    later = set(git.text("for-each-ref", "--format=%(refname:strip=2)", "--merged", "HEAD", "refs/tags").split())
    if later := later - set(source.tags):
        git.run("update-ref", "--stdin", stdin=os.fsencode("".join(f"delete refs/tags/{tag}\n" for tag in later)))
    for path, commit in sorted(source.submodules.items()):
        if not (target / path).resolve().is_relative_to(target.resolve()):
            raise CellError(
                f"The submodule path {path} leads out of the checkout.", "Check where the record came from."
            )
        if not (checkout / path / ".git").exists():
            raise CellError(
                f"The submodule {path} is not checked out here.",
                "Run: git submodule update --init --recursive",
            )
        _clone(checkout / path, commit, target / path)
    for parent in {
        max((p for p in source.submodules if path.startswith(f"{p}/")), default="") for path in source.submodules
    }:
        Git(target / parent).answer("submodule", "init")
    if source.patch_sha256:
        if not patch.is_file() or sha256_of_file(patch) != source.patch_sha256:
            raise CellError(
                f"The run had uncommitted changes, and {patch} is missing or altered.",
                "Fetch the whole run folder.",
            )
        git.run("apply", "--whitespace=nowarn", str(patch), env=_PRISTINE)


def _clone(origin: Path, commit: str, target: Path) -> Git:
    if not Git(origin).commit_of(commit):
        raise CellError(
            f"{origin} lacks the commit {commit}.",
            f"Run: git -C {shlex.quote(str(origin))} fetch origin {commit}",
        )
    target.mkdir(parents=True, exist_ok=True)
    git = Git(target)
    # Hard links would let a build's chmod reach the user's files. No setting, and so no token, is copied.
    git.run(
        "clone",
        "--quiet",
        "--mirror",
        "--no-hardlinks",
        "--dissociate",
        "--template=",
        "--origin=origin",
        "--",
        str(origin),
        ".git",
    )
    git.run("config", "--file", ".git/config", "core.bare", "false")
    git.run("config", "--remove-section", "remote.origin")
    if not git.commit_of(commit):
        git.run("fetch", "--quiet", "--update-shallow", str(origin), commit)
    git.run("update-ref", "--no-deref", "HEAD", commit)
    git.run("reset", "--quiet", "--hard", env=_PRISTINE)
    return git


def files_in(copy: Path) -> list[str]:
    found = []
    for parent, folders, names in os.walk(copy):
        folders[:] = [name for name in folders if name != ".git"]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [str(Path(parent, name).relative_to(copy)) for name in names + links]
    return sorted(found)


def digest_of_files(copy: Path, globs: Sequence[str]) -> str:
    def content(path: Path) -> object:
        return str(path.readlink()) if path.is_symlink() else (sha256_of_file(path), os.access(path, os.X_OK))

    return sha256_of_value({name: content(copy / name) for name in matching(globs, files_in(copy))})
