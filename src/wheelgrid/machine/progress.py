"""What the steps tell a front end while they work."""

from collections.abc import Callable
from dataclasses import dataclass

from wheelgrid.model.records import CellRecord


@dataclass(frozen=True)
class Notice:
    text: str
    cell: str | None = None
    warning: bool = False


@dataclass(frozen=True)
class StepStarted:
    cell: str
    step: str


@dataclass(frozen=True)
class Transfer:
    """A download or upload is under way; `total` is 0 where the size is unknown."""

    name: str
    done: int
    total: int


@dataclass(frozen=True)
class CellFinished:
    record: CellRecord


Progress = Notice | StepStarted | Transfer | CellFinished
Emit = Callable[[Progress], None]
