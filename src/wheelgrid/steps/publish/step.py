"""The publish step: wheels and their sidecars, then pages, then aliases, then the shared cache."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from wheelgrid.base.errors import PublishRefusedError
from wheelgrid.machine.backoff import Backoff
from wheelgrid.machine.progress import Emit
from wheelgrid.model.event import Event
from wheelgrid.model.records import Plan
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.model.stored import Value
from wheelgrid.source.git import Git
from wheelgrid.steps.publish import index, rule, shared_cache, sidecars
from wheelgrid.steps.publish.after import run_after
from wheelgrid.steps.publish.alias import move_alias
from wheelgrid.steps.publish.copies import REAL_NAME, update_copies
from wheelgrid.steps.publish.deliveries import Delivery, deliver
from wheelgrid.steps.publish.store import Store, Stores
from wheelgrid.storage.buckets.credentials import find_credentials
from wheelgrid.storage.destinations import Destination, collisions, find_destinations, foreseen_collisions, with_version
from wheelgrid.storage.pages import PAGE, Link
from wheelgrid.storage.shared_cache import OBJECTS, OBJECTS_ENTRY, WHEEL_ENTRY
from wheelgrid.storage.sidecars import SUFFIXES
from wheelgrid.storage.urls import BucketUrl, parse_folder


class PublishResult(Value):
    """In a dry run, `written` is what a push would write to empty buckets."""

    written: tuple[str, ...] = ()
    unchanged: tuple[str, ...] = ()
    dry_run: bool = False
    # Why a real publish would be refused.
    refusals: tuple[str, ...] = ()
    # The `after` commands that ran, or would run.
    commands: tuple[str, ...] = ()


def check_before_building(plan: Plan, event: Event, environ: Mapping[str, str]) -> None:
    """Raises now what would stop the publish step after hours of compiling. Writes nothing."""
    if rule.why_no_upload(plan, event):
        return
    destinations = find_destinations(rule.matching_publications(plan, event), environ)
    if reasons := list(rule.objections_to_plan(plan, event)):
        raise rule.refusal(reasons)
    _refuse_any(foreseen_collisions(plan, destinations))
    for location, credentials in rule.accounts_of(_roots(destinations, _cache_root(plan, environ))):
        find_credentials(location, credentials, environ)


def publish(
    folder: RunFolder,
    event: Event,
    checkout: Path,
    environ: Mapping[str, str],
    emit: Emit,
    *,
    dry_run: bool = False,
    backoff: Backoff | None = None,
) -> PublishResult:
    """Publishes a run folder if the rule allows it. A dry run only says what would be written."""
    backoff = backoff or Backoff()
    run = rule.Evidence(folder, folder.read_plan(), folder.read_records())
    if dry_run:
        return _rehearse(run, event, checkout, environ)
    if reason := rule.why_no_upload(run.plan, event):
        raise PublishRefusedError(reason, "`wheelgrid publish --dry-run` lists what a push would write.")
    publications = rule.matching_publications(run.plan, event)
    destinations = find_destinations(publications, environ)
    cache = _cache_root(run.plan, environ)
    _refuse_any(collisions(run.records, destinations))
    roots = _roots(destinations, cache)
    stores = rule.open_stores(run, event, checkout, roots, environ, backoff, emit)

    deliveries = deliver(stores, run, destinations, checkout)
    links = _describe_wheels(stores, deliveries, run.plan.source.commit_time)
    _update_pages(stores, deliveries, links)
    _move_aliases(stores, deliveries, links, run.plan, Git(checkout))
    if cache:
        _fill_cache(stores(cache), cache.key, run)
    run_after(publications, run.plan.branch, checkout, environ, backoff.stop, emit)

    written = {BucketUrl(root.location, key) for root in roots for key in stores(root).written}
    linked = {d.linked_from / (d.name + suffix) for d in deliveries if d.linked_from for suffix in ("", *SUFFIXES)}
    urls = [url for url in dict.fromkeys(_urls(run, destinations, cache)) if url not in linked]
    return PublishResult(
        written=tuple(str(url) for url in urls if url in written),
        unchanged=tuple(str(url) for url in urls if url not in written),
        commands=tuple(command for publication in publications for command in publication.after),
    )


def _rehearse(run: rule.Evidence, event: Event, checkout: Path, environ: Mapping[str, str]) -> PublishResult:
    publications = rule.matching_publications(run.plan, event) or run.plan.publications
    destinations = find_destinations(publications, environ)
    unbuilt = [d for d in destinations if not (record := run.records.get(d.cell_id)) or not record.wheel]
    refusals = [
        *rule.objections(run, event, checkout),
        *collisions(run.records, destinations),
        *foreseen_collisions(run.plan, unbuilt),
    ]
    urls = _urls(run, destinations, _cache_root(run.plan, environ) if destinations else None)
    return PublishResult(
        written=tuple(dict.fromkeys(map(str, urls))),
        dry_run=True,
        refusals=tuple(dict.fromkeys(refusals)),
        commands=tuple(command for publication in publications for command in publication.after),
    )


def _refuse_any(collisions: Iterator[str]) -> None:
    if collision := next(collisions, None):
        raise PublishRefusedError(
            collision,
            'Put {cuda} and {flavor} in the URL, narrow the entry with `when`, or set local-version = "{cuda}" '
            "under [package]. If the package versions itself by cell, hand it the cell in [build] env.",
        )


def _cache_root(plan: Plan, environ: Mapping[str, str]) -> BucketUrl | None:
    cache = plan.shared_cache
    return parse_folder(cache.url, cache.endpoint, environ, cache.credentials) if cache else None


def _roots(destinations: Sequence[Destination], cache: BucketUrl | None) -> list[BucketUrl]:
    return [destination.to for destination in destinations] + ([cache] if cache else [])


def _urls(run: rule.Evidence, destinations: Sequence[Destination], cache: BucketUrl | None) -> Iterator[BucketUrl]:
    """What a person would look for; wheelgrid's own notes are left out."""
    for destination in destinations:
        record = run.records.get(destination.cell_id)
        name = record.wheel.name if record and record.wheel else f"<package>-<version>-{destination.cell_id}.whl"
        for suffix in ("", *SUFFIXES):
            yield destination.folder_in(destination.to, name) / (name + suffix)
        for root in destination.roots:
            yield from (destination.folder_in(root, name) / PAGE, root / PAGE)
        if destination.latest and destination.latest_version:
            copy = destination.folder_in(destination.latest, name) / with_version(name, destination.latest_version)
            yield from (copy, copy / REAL_NAME)
    if cache:
        for record in run.built:
            if record.wheel and record.wheel.key:
                yield cache / WHEEL_ENTRY.format(record.wheel.key)
            if (run.folder.cell_folder(record.id) / OBJECTS).is_file():
                yield cache / OBJECTS_ENTRY.format(record.id)


def _describe_wheels(stores: Stores, deliveries: Sequence[Delivery], commit_time: int) -> list[Link]:
    from packaging.metadata import parse_email

    orders = {folder: index.next_order(stores(folder), folder.key) for folder in {d.folder for d in deliveries}}
    links = []
    for delivery in deliveries:
        store, folder = stores(delivery.folder), delivery.folder.key
        sidecars.complete(store, folder, delivery.name, delivery.sha256, delivery.sidecars)
        requires_python = parse_email(delivery.sidecars.metadata)[0].get("requires_python", "")
        link = Link(
            name=delivery.name,
            href=quote(delivery.name),
            sha256=delivery.sha256,
            requires_python=" ".join(requires_python.split()) or None,
            metadata_sha256=hashlib.sha256(delivery.sidecars.metadata).hexdigest(),
            cells=tuple(destination.cell_id for destination in delivery.destinations),
            order=orders[delivery.folder],
        )
        links.append(index.note_link(store, folder, link, commit_time))
    return links


def _seen_from(folder: BucketUrl, delivery: Delivery, link: Link) -> Link:
    return link.changed(href=quote(posixpath.relpath(f"/{delivery.key}", f"/{folder.key}")))


def _update_pages(stores: Stores, deliveries: Sequence[Delivery], links: Sequence[Link]) -> None:
    pages: dict[BucketUrl, list[Link]] = {delivery.folder: [] for delivery in deliveries}
    for delivery, link in zip(deliveries, links, strict=True):
        if folder := delivery.linked_from:
            pages.setdefault(folder, []).append(_seen_from(folder, delivery, link))
    for folder, elsewhere in pages.items():
        index.update_wheel_page(stores(folder), folder.key, elsewhere)
    destinations = [destination for delivery in deliveries for destination in delivery.destinations]
    for root in dict.fromkeys(destination.to for destination in destinations if not destination.flat):
        index.update_root_page(stores(root), root.key)


def _move_aliases(stores: Stores, deliveries: Sequence[Delivery], links: Sequence[Link], plan: Plan, git: Git) -> None:
    aliases: dict[BucketUrl, dict[str, Link]] = defaultdict(dict)
    roots: dict[BucketUrl, None] = {}
    copied: dict[tuple[BucketUrl, str], None] = {}
    for delivery, link in zip(deliveries, links, strict=True):
        for destination in delivery.destinations:
            if destination.latest:
                folder = destination.folder_in(destination.latest, link.name)
                twin = aliases[folder].get(link.name, link)
                cells = tuple(sorted({*twin.cells, *link.cells}))
                aliases[folder][link.name] = _seen_from(folder, delivery, link).changed(cells=cells)
                if not destination.flat:
                    roots[destination.latest] = None
                if destination.latest_version:
                    copied[folder, destination.latest_version] = None
    for folder, listed in aliases.items():
        move_alias(stores(folder), folder.key, list(listed.values()), plan.source, git)
    local = {delivery.sha256: delivery.path for delivery in deliveries if delivery.path}
    for folder, version in copied:
        update_copies(stores(folder), folder.key, version, local)
    for root in roots:
        index.update_root_page(stores(root), root.key)


def _fill_cache(store: Store, root: str, run: rule.Evidence) -> None:
    for record in run.built:
        assert record.wheel
        shared_cache.store_wheel(store, root, record.wheel, run.folder.wheel_file(record))
        if (objects := run.folder.cell_folder(record.id) / OBJECTS).is_file():
            shared_cache.store_objects(store, root, record.id, objects, run.plan.source.commit_time)
