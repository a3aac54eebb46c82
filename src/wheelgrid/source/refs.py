"""Tags and branches, from which many packages take their version."""

import os

from wheelgrid.base.files import sha256_of_value
from wheelgrid.model.records import Source, Tag
from wheelgrid.source.git import Git


def tags_in_history(git: Git, commit: str) -> tuple[Tag, ...]:
    """The tags of the commit and its ancestors."""
    # Only an annotated tag has the third field, which is what it points at.
    fields = "--format=%(refname:strip=2) %(objectname) %(*objectname)"
    rows = (line.split(" ") for line in git.text("for-each-ref", fields, "--merged", commit, "refs/tags").split("\n"))
    return tuple(Tag(name=row[0], commit=row[2] or row[1], annotated=bool(row[2])) for row in rows if row[0])


def digest_of_other_refs(git: Git, commit: str, tags: tuple[Tag, ...]) -> str:
    """A digest of the other branches and tags. A remote's count as local, so a clone has its origin's."""
    known, refs = {f"refs/tags/{tag.name}" for tag in tags}, set()
    fields = "--format=%(objectname) %(refname)"
    for line in git.text("for-each-ref", fields, "refs/heads", "refs/remotes", "refs/tags").split("\n"):
        tip, _, ref = line.partition(" ")
        name = ref.split("/", 3 if ref.startswith("refs/remotes/") else 2)[-1]
        if tip != commit and ref not in known and name not in ("", "HEAD"):
            refs.add((name, tip))
    return sha256_of_value(sorted(refs))


def restore_refs(git: Git, source: Source) -> None:
    """Gives a private copy the recorded branch and tags, whatever has been tagged, moved or deleted since."""
    if source.branch:
        git.run("update-ref", f"refs/heads/{source.branch}", source.commit)
        git.run("symbolic-ref", "HEAD", f"refs/heads/{source.branch}")
    present = set(tags_in_history(git, source.commit))
    if later := present - set(source.tags):
        git.run("update-ref", "--stdin", stdin=os.fsencode("".join(f"delete refs/tags/{t.name}\n" for t in later)))
    lost = [tag for tag in source.tags if tag not in present]
    # A shallow clone lacks the older commits.
    history = set(git.text("rev-list", source.commit).split()) if lost else set()
    for tag in (tag for tag in lost if tag.commit in history):
        git.run("update-ref", f"refs/tags/{tag.name}", _annotate(git, tag, source) if tag.annotated else tag.commit)


def _annotate(git: Git, tag: Tag, source: Source) -> str:
    text = f"object {tag.commit}\ntype commit\ntag {tag.name}\ntagger wheelgrid <> {source.commit_time} +0000\n\n"
    return git.run("mktag", stdin=os.fsencode(text)).decode().strip()
