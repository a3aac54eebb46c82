"""The names of the planned source's files, without a copy of them."""

from pathlib import Path

from wheelgrid.model.records import Source
from wheelgrid.source.git import Git


def list_files(checkout: Path, source: Source) -> list[str]:
    """Returns the files of the commit, of its submodules and of the uncommitted changes, as far as they are here."""
    files = set()
    for folder, commit in {"": source.commit, **source.submodules}.items():
        git = Git(checkout / folder)
        # A reused wheel needs no source, so a host may lack it.
        if git.commit_of(commit):
            files |= {f"{folder}/{name}".lstrip("/") for name in git.names("ls-tree", "-rz", "--name-only", commit)}
    deleted = {path for path in source.changed_paths if not (checkout / path).exists()}
    return sorted((files | set(source.changed_paths)) - deleted - source.submodules.keys())
