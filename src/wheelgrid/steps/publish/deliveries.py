"""Getting each wheel into its folders, unless a wheel of the same name and inputs is there already."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from wheelgrid.base.errors import InfrastructureError, PublishRefusedError
from wheelgrid.machine.progress import Notice
from wheelgrid.model.records import CellRecord
from wheelgrid.model.wheelfile import metadata_bytes
from wheelgrid.steps.publish import sidecars
from wheelgrid.steps.publish.alias import newest_links
from wheelgrid.steps.publish.inputs import InputsComparison
from wheelgrid.steps.publish.rule import Evidence
from wheelgrid.steps.publish.store import Store, Stores
from wheelgrid.storage.destinations import Destination
from wheelgrid.storage.sidecars import RECORD
from wheelgrid.storage.urls import BucketUrl


@dataclass(frozen=True)
class Delivery:
    """One wheel in one folder. Several cells may have made the same wheel."""

    folder: BucketUrl
    name: str
    sha256: str
    sidecars: sidecars.Sidecars
    # None where an earlier push's bytes stay in place of this run's.
    path: Path | None
    destinations: list[Destination]
    # This commit's own folder, where `folder` is an earlier commit's. It gets only a link.
    linked_from: BucketUrl | None = None

    @property
    def key(self) -> str:
        return self.folder.key + self.name


def prepare_deliveries(
    stores: Stores, run: Evidence, destinations: Sequence[Destination], checkout: Path
) -> Callable[[], list[Delivery]]:
    """Checks every name. The result uploads the wheels whose names are free, and returns what each name then holds."""
    lock = run.folder.lock_file.read_bytes()
    comparison = InputsComparison(checkout, lock, run.plan.matrix_file)

    def standing(delivery: Delivery) -> Delivery | None:
        records = [run.records[destination.cell_id] for destination in delivery.destinations]
        return _standing(stores(delivery.folder), delivery, records, comparison)

    def of_earlier_commit(delivery: Delivery) -> Delivery | None:
        """A commit's folder is always free, but the alias leads to the last wheel of that name."""
        destination, store = delivery.destinations[0], stores(delivery.folder)
        if destination.per_commit and destination.latest and run.records[destination.cell_id].settings.package.inputs:
            alias = destination.folder_in(destination.latest, delivery.name).key
            for link in (link for link in newest_links(store, alias) if link.name == delivery.name):
                folder = replace(delivery.folder, key=link.key_from(alias).removesuffix(link.name))
                with suppress(PublishRefusedError):
                    if folder != delivery.folder:
                        return standing(replace(delivery, folder=folder, linked_from=delivery.folder))
        return None

    def upload(delivery: Delivery) -> Delivery:
        assert delivery.path
        store = stores(delivery.folder)
        sidecars.prepare(store, delivery.folder.key, delivery.name, delivery.sha256, delivery.sidecars)
        store.upload(delivery.key, delivery.path, delivery.sha256)
        if found := standing(delivery):
            return found
        raise InfrastructureError(f"{store.location}{delivery.key} is not there after its upload.", "Run it again.")

    checked = [
        (delivery, standing(delivery) or of_earlier_commit(delivery)) for delivery in _wanted(run, destinations, lock)
    ]
    return lambda: [found or upload(delivery) for delivery, found in checked]


def _wanted(run: Evidence, destinations: Sequence[Destination], lock: bytes) -> list[Delivery]:
    deliveries: dict[BucketUrl, Delivery] = {}
    for destination in destinations:
        record = run.records[destination.cell_id]
        assert record.wheel
        folder, path = destination.folder_in(destination.to, record.wheel.name), run.folder.wheel_file(record)
        beside = sidecars.Sidecars(
            metadata=metadata_bytes(path, path.name), record=record.to_json().encode(), lock=lock
        )
        delivery = Delivery(folder, path.name, record.wheel.sha256, beside, path, [])
        deliveries.setdefault(folder / path.name, delivery).destinations.append(destination)
    return list(deliveries.values())


def _standing(
    store: Store, mine: Delivery, records: Sequence[CellRecord], comparison: InputsComparison
) -> Delivery | None:
    if not (found := store.hash(mine.key)):
        return None
    if found.sha256 == mine.sha256:
        return mine
    url = f"{store.location}{mine.key}"
    refused = f"{url} already holds other bytes, and is never overwritten."
    advice = "Give the wheel a new version, or put {commit} in the destination."
    if not (theirs := sidecars.find(store, mine.folder.key, mine.name, found.sha256)):
        raise PublishRefusedError(f"{refused}\nNo record beside it says what it was built from.", advice)
    if names := min((comparison.differences(record, theirs, url + RECORD) for record in records), key=len):
        narrow = " If only some files make the wheel, list them in package.inputs." * ("commit" in names)
        raise PublishRefusedError(f"{refused}\nThese inputs differ: {', '.join(names)}.", advice + narrow)
    store.emit(Notice(f"{url} is already published from the same inputs, and stays."))
    return replace(mine, sha256=found.sha256, sidecars=theirs, path=None)
