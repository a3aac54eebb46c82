"""The commit that a change is compared with."""

from collections.abc import Sequence
from pathlib import Path

from wheelgrid.base.globs import matching
from wheelgrid.source.git import Git

_MOST_ANCESTORS = 50


def find_base_commit(checkout: Path, commit: str, base: str | None) -> str | None:
    """Returns the merge base of `commit` and the ref `base`, or None where the clone cannot tell."""
    if not base:
        return None
    git = Git(checkout)
    # A shallow clone of a pull request's merge commit lacks the base, but names it.
    return git.answer("merge-base", "--end-of-options", base, commit) or (
        base if base in git.parents_of(commit) else None
    )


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
