"""The commit that a change is compared with."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from wheelgrid.base.globs import matching
from wheelgrid.source.git import Git

_MOST_ANCESTORS, _MOST_BRANCHES = 50, 5


def find_base_commit(checkout: Path, commit: str, base: str | None) -> str | None:
    """Returns the merge base of `commit` and the ref `base`, or None where the clone cannot tell."""
    if not base:
        return None
    git = Git(checkout)
    # A shallow clone of a pull request's merge commit lacks the base, but names it.
    return git.answer("merge-base", "--end-of-options", base, commit) or (
        base if base in git.parents_of(commit) else None
    )


def branches_with(checkout: Path, commit: str, globs: Sequence[str]) -> list[str]:
    """Returns the branches that `globs` name outright, then those that they match and that hold the commit."""
    refs = Git(checkout).answer(
        "for-each-ref", "--format=%(refname)", "--contains", commit, "refs/heads", "refs/remotes"
    )
    known = (ref.split("/", 3 if ref.startswith("refs/remotes/") else 2)[-1] for ref in (refs or "").split())
    plain = [glob for glob in globs if not set(glob) & set("*?[")]
    matched = [name for name in known if any(fnmatchcase(name, glob) for glob in globs)]
    return list(dict.fromkeys([*plain, *matched]))[:_MOST_BRANCHES]


def commits_with_same_inputs(checkout: Path, commit: str, inputs: Sequence[str]) -> list[str]:
    """Returns `commit`, then its ancestors back to the last change of a file that `inputs` matches."""
    git, same = Git(checkout), [commit]
    line = git.answer("rev-list", "--first-parent", "--skip=1", f"-n{_MOST_ANCESTORS}", commit) if inputs else None
    for ancestor in (line or "").split():
        changed = git.names("diff-tree", "-r", "-z", "--name-only", ancestor, commit)
        # A moved submodule may have changed any file in it.
        if matching(inputs, changed) or any(glob.startswith(f"{name}/") for glob in inputs for name in changed):
            break
        same.append(ancestor)
    return same
