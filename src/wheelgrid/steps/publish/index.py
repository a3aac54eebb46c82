"""The pages of a destination, rebuilt from what the bucket holds."""

from collections.abc import Sequence
from urllib.parse import quote

from wheelgrid.model.stored import Document
from wheelgrid.steps.publish.store import Store
from wheelgrid.storage.pages import PAGE, Link, page_keys, parse_page, render_page
from wheelgrid.storage.urls import NOTES

_DISTRIBUTIONS = (".whl", ".tar.gz", ".zip")
_LINK_NOTES = f"{NOTES}/links/"


class LinkNote(Document):
    """What a page says of a wheel. It is kept apart so that any publisher can make the link again."""

    link: Link
    commit_time: int


def note_key(folder: str, wheel_name: str) -> str:
    """Returns the key of a wheel's LinkNote."""
    return f"{folder}{_LINK_NOTES}{wheel_name}.json"


def next_order(store: Store, folder: str) -> int:
    """Returns the `order` of the next wheels to be listed in a folder."""
    links = _known_links(store, folder, [store.read(folder + PAGE)])
    return 1 + max((link.order for link in links.values()), default=0)


def note_link(store: Store, folder: str, link: Link, commit_time: int) -> Link:
    """Stores the link, and returns it as it stands: an earlier push may have published it for other cells."""
    mine = LinkNote(link=link, commit_time=commit_time)

    def merged(note: LinkNote) -> LinkNote:
        if note.link.sha256 != link.sha256:
            note = mine
        cells = tuple(sorted({*note.link.cells, *link.cells}))
        # A wheel that is the page's newest already needs no write.
        newer = mine if commit_time > note.commit_time and link.order > note.link.order + 1 else note
        return newer.changed(link=newer.link.changed(cells=cells))

    return store.update(note_key(folder, link.name), mine, merged).link


def update_wheel_page(store: Store, folder: str, elsewhere: Sequence[Link] = ()) -> None:
    """Makes a folder's page list all its wheels, and these links to other folders."""

    def page(found: Sequence[bytes | None]) -> bytes:
        known = _known_links(store, folder, found)
        files = store.list(folder).files
        notes = store.list(folder + _LINK_NOTES).files
        links = _links_elsewhere(known) | {link.name: link for link in elsewhere}
        for name, version in files.items():
            if name.endswith(_DISTRIBUTIONS):
                old, stamp = known.get(name), notes.get(f"{name}.json")
                noted = _noted_link(store, folder, name, stamp, old) if stamp else None
                links[name] = noted or _foreign_link(name, version, old, f"{name}.metadata" in files)
        return render_page(links.values())

    store.settle(page_keys(folder), page)


def update_root_page(store: Store, root: str) -> None:
    """Makes the index's root page list all its packages."""

    def page(found: Sequence[bytes | None]) -> bytes:
        links = _links_elsewhere(_known_links(store, root, found))
        listing = store.list(root)
        for name in listing.folders:
            if name and not name.startswith("."):
                links[name] = Link(name=name, href=f"{quote(name)}/")
        # Another tool may keep wheels right here, for --find-links.
        for name in listing.files:
            if name.endswith(_DISTRIBUTIONS):
                links[name] = Link(name=name, href=quote(name))
        return render_page(links.values())

    store.settle(page_keys(root), page)


def _known_links(store: Store, folder: str, pages: Sequence[bytes | None]) -> dict[str, Link]:
    origin = f"{store.location}{folder}"
    return {name: link for page in reversed(pages) for name, link in parse_page(page, origin).items()}


def _links_elsewhere(known: dict[str, Link]) -> dict[str, Link]:
    """No listing shows what another tool linked to outside this folder."""
    return {name: link for name, link in known.items() if "/" in link.href.removeprefix("./").rstrip("/")}


def _noted_link(store: Store, folder: str, name: str, stamp: str, old: Link | None) -> Link | None:
    if old and old.stamp == stamp:
        return old
    note = store.read_document(LinkNote, note_key(folder, name))
    return note.link.changed(stamp=stamp, yanked=old.yanked if old else None) if note else None


def _foreign_link(name: str, version: str, old: Link | None, has_metadata: bool) -> Link:
    """Never downloaded: it keeps what an earlier page said of it for as long as the file stays the same."""
    if old is None or old.stamp not in (None, version):
        return Link(name=name, href=quote(name), stamp=version, yanked=old.yanked if old else None)
    metadata = old.metadata_sha256 if has_metadata else None
    return old.changed(href=quote(name), stamp=version, metadata_sha256=metadata)
