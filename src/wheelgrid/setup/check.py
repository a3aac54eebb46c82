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
        return cls(name, "missing" if required else "warning", detail, fix)
