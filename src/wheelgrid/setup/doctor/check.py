"""One finding of `wheelgrid doctor`."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Check:
    name: str
    # "missing" would stop `wheelgrid run` here; "warning" would not.
    status: Literal["ok", "warning", "missing"]
    detail: str
    fix: str = ""

    @classmethod
    def fault(cls, name: str, detail: str, fix: str, *, required: bool) -> Self:
        """A fault: missing if a run needs the thing, else a warning."""
        return cls(name, "missing" if required else "warning", detail, fix)
