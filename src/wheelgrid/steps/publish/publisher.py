"""What every kind of destination offers the publish step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from wheelgrid.base.errors import PublishRefusedError
from wheelgrid.machine.progress import Emit, Notice
from wheelgrid.steps.publish.rule import Permit, Wheel
from wheelgrid.storage.services.credentials import find_password
from wheelgrid.storage.services.targets import Target, objections_to_wheel

if TYPE_CHECKING:
    from wheelgrid.storage.services.http import Http

# Does the writing, and returns each URL with whether it had to be written.
Upload = Callable[[], dict[str, bool]]


class Publisher(Protocol):
    """Only `prepare` and what it returns use the network, and only the latter writes."""

    def check_credentials(self, environ: Mapping[str, str]) -> None: ...

    def objections(self) -> Iterator[PublishRefusedError]:
        """Yields what the destination would refuse even if it were empty."""

    def urls(self) -> Iterator[str]:
        """Yields what a person would look for there; wheelgrid's own notes are left out."""

    def prepare(self, permit: Permit) -> Upload:
        """Looks at what the destination holds, and raises if a name is taken."""


class ServicePublisher:
    """What the publishers to an index and to GitHub share."""

    def __init__(self, target: Target, cell_ids: Sequence[str], wheels: Mapping[str, Wheel]) -> None:
        self.target = target
        # Cells that made the same wheel share one file.
        self.wheels = {wheels[cell_id].name: wheels[cell_id] for cell_id in reversed(cell_ids) if cell_id in wheels}
        self.wheels = dict(sorted(self.wheels.items()))
        self.names = [*self.wheels, *(unbuilt_name(cell_id) for cell_id in cell_ids if cell_id not in wheels)]

    def check_credentials(self, environ: Mapping[str, str]) -> None:
        find_password(self.target.kind, self.target.credentials, environ)

    def objections(self) -> Iterator[PublishRefusedError]:
        for wheel in self.wheels.values():
            yield from objections_to_wheel(self.target, wheel.path)

    def connect(self, permit: Permit) -> "Http":
        from wheelgrid.storage.services.http import Http

        return Http(permit.environ, permit.backoff, permit.emit)

    def keep_or_refuse(self, url: str, emit: Emit, detail: str = "") -> None:
        """Handles a name that holds other bytes than this run's."""
        if not self.target.skip_existing:
            raise PublishRefusedError(
                f"{url} already holds other bytes, and is never overwritten.\n{detail}".strip(),
                "Give the wheel a new version, or set skip-existing = true in the entry to keep the published one.",
            )
        emit(Notice(f"{url} already holds other bytes, and stays.", warning=True))


def unbuilt_name(cell_id: str) -> str:
    """Returns what a dry run shows for a wheel that is not built yet."""
    return f"<package>-<version>-{cell_id}.whl"
