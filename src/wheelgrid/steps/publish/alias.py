"""The `latest` alias: pages that link to the wheels of the newest published commit.

Each push that is ahead leaves a marker of its own, and the page is made from the newest marker. No marker
overwrites another, so two pushes at once agree on the outcome even where conditions are ignored.
"""

from collections.abc import Sequence

from wheelgrid.machine.progress import Notice
from wheelgrid.model.records import Commit, Source
from wheelgrid.model.stored import Document
from wheelgrid.source.git import Git
from wheelgrid.steps.publish.store import Store
from wheelgrid.storage.pages import Link, page_keys, render_page
from wheelgrid.storage.urls import NOTES

_ANCESTORS_KEPT = 500
_MARKERS = f"{NOTES}/latest/"


class Marker(Document):
    commit: Commit
    commit_time: int
    # Its nearest ancestors, for clones that lack this commit, and the markers that it took over from.
    follows: tuple[Commit, ...]
    links: tuple[Link, ...]


def move_alias(store: Store, folder: str, links: Sequence[Link], source: Source, git: Git) -> None:
    """Points the alias at these links, unless it is at a newer commit."""
    markers = _read_markers(store, folder)
    ancestors = _nearest_ancestors(git, source.commit)
    mine = Marker(commit=source.commit, commit_time=source.commit_time, follows=ancestors, links=tuple(links))
    standing = _newest(markers) if markers else None
    if standing and standing.commit == mine.commit:
        _add_links(store, folder, standing, links)
    elif standing is None or _is_ahead(mine, standing, git):
        replaced = {marker.commit for marker in markers} - {mine.commit}
        mine = mine.changed(follows=tuple(sorted({*ancestors, *replaced})))
        store.create(_marker_key(folder, mine.commit), mine.to_json().encode())

    def page(_: object) -> bytes:
        markers[:] = _read_markers(store, folder) or markers or [mine]
        return render_page(_newest(markers).links)

    # Also when this push is behind: the newer one may have been killed before it wrote the page.
    store.settle(page_keys(folder), page)
    newest = _newest(markers)
    for marker in markers:
        if marker.commit in newest.follows:
            store.delete(_marker_key(folder, marker.commit))
    if newest.commit != mine.commit:
        text = f"{store.location}{folder} stays at {newest.commit[:12]}: this commit is not known to be newer."
        store.emit(Notice(text))


def newest_links(store: Store, folder: str) -> tuple[Link, ...]:
    """Returns the links that the alias should have now."""
    return _newest(markers).links if (markers := _read_markers(store, folder)) else ()


def _is_ahead(mine: Marker, standing: Marker, git: Git) -> bool:
    if standing.commit in mine.follows or git.is_ancestor(standing.commit, mine.commit):
        return True
    if mine.commit in standing.follows or git.is_ancestor(mine.commit, standing.commit):
        return False
    # A shallow clone, or rewritten history.
    return mine.commit_time > standing.commit_time


def _newest(markers: Sequence[Marker]) -> Marker:
    """From the markers alone, so that publishers with different clones choose the same one."""
    followed = {commit for marker in markers for commit in marker.follows}
    return max(markers, key=lambda marker: (marker.commit not in followed, marker.commit_time, marker.commit))


def _add_links(store: Store, folder: str, marker: Marker, links: Sequence[Link]) -> None:
    """The same commit again, perhaps from another matrix: cells that this run lacks keep their wheels."""
    cells, names = {cell for link in links for cell in link.cells}, {link.name for link in links}

    def merged(old: Marker) -> Marker:
        if all(link in old.links for link in links):
            return old
        kept = [link for link in old.links if link.name not in names and not cells.issuperset(link.cells)]
        return old.changed(links=(*kept, *links))

    store.update(_marker_key(folder, marker.commit), marker, merged)


def _nearest_ancestors(git: Git, commit: str) -> tuple[str, ...]:
    history = git.text("rev-list", f"--max-count={_ANCESTORS_KEPT}", "--skip=1", commit, "--").split()
    return tuple(sorted({*git.parents_of(commit), *history}))


def _marker_key(folder: str, commit: str) -> str:
    return f"{folder}{_MARKERS}{commit}.json"


def _read_markers(store: Store, folder: str) -> list[Marker]:
    notes = folder + _MARKERS
    names = store.list(notes).files
    while True:
        found = [store.read_document(Marker, notes + name) for name in names if name.endswith(".json")]
        # A marker that has just gone was replaced by one that this listing may have missed.
        if all(found) or names == (names := store.list(notes).files):
            return [marker for marker in found if marker]
