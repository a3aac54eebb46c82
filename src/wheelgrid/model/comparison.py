"""How a wheel differs from an earlier one, in as much detail as a record keeps and a screen shows."""

from collections.abc import Iterator, Sequence
from typing import Literal

from wheelgrid.base.words import counted
from wheelgrid.model.stored import Value

Change = Literal["added", "removed", "changed"]
# In the order in which they rank a regression.
RESOURCES = ("spills", "stack", "registers", "shared", "constant", "code")


class Resources(Value):
    """In bytes, but for registers. None where it is not known, as for PTX."""

    code: int
    registers: int | None = None
    shared: int | None = None
    constant: int | None = None
    stack: int | None = None
    spills: int | None = None


class KernelGroup(Value):
    """The instances of one template that had the same kind of change, with the figures of the worst."""

    template: str
    change: Change
    instances: int
    archs: tuple[str, ...]
    name: str
    arch: str
    old: Resources | None = None
    new: Resources | None = None

    @property
    def title(self) -> str:
        """The template, and how many of its instances this is about."""
        return self.template + (f" ({self.instances} instances)" if self.instances > 1 else "")

    def growth(self, resource: str) -> int:
        """Returns by how much a resource grew."""
        old, new = (getattr(side, resource, None) or 0 for side in (self.old, self.new))
        return new - old

    def figure(self, resource: str) -> str:
        """Returns '32 -> 64', or '32' where there is only one value, or '-' where there is none."""
        values = [getattr(side, resource) for side in (self.old, self.new) if side]
        return " -> ".join(dict.fromkeys("-" if value is None else f"{value:,}" for value in values))


class FileChange(Value):
    name: str
    change: Change
    # Unpacked sizes.
    old: int | None = None
    new: int | None = None
    # What it added to the wheel's size.
    packed_growth: int = 0

    @property
    def figure(self) -> str:
        return size_change(self.old, self.new)


class Side(Value):
    wheel: str
    size: int
    # Distinct names.
    kernels: int


class Comparison(Value):
    old: Side
    new: Side
    # What the old wheel is, such as "base 0558d8d123 (from the cache)".
    against: str = ""
    # Kernels by kind of change, each counted once however many architectures it has.
    counts: dict[Change, int] = {}
    # The worst groups and the files that grew most, and how many there are of each.
    groups: tuple[KernelGroup, ...] = ()
    group_count: int = 0
    files: tuple[FileChange, ...] = ()
    file_count: int = 0
    # A line for each of: needed libraries, exported symbols and requirements, if they changed.
    interface: tuple[str, ...] = ()

    @property
    def of_kernels(self) -> str:
        """'2 kernels changed, 1 added', or 'no kernel changed'."""
        parts = [f"{number} {change}" for change, number in self.counts.items()]
        for change, number in list(self.counts.items())[:1]:
            parts[0] = f"{counted(number, 'kernel')} {change}"
        return ", ".join(parts) or "no kernel changed"

    @property
    def headline(self) -> str:
        """The whole comparison in one line."""
        worst = next((f" ({text})" for text in _regressions(self.groups[:1])), "")
        kernels = f"{self.of_kernels}{worst}; " if self.old.kernels or self.new.kernels else ""
        growth = self.new.size - self.old.size
        return f"{kernels}the wheel is {size(self.new.size)} ({'-' if growth < 0 else '+'}{size(abs(growth))})"


def _regressions(groups: Sequence[KernelGroup]) -> Iterator[str]:
    for group in groups:
        for resource in RESOURCES[:4] if group.old else RESOURCES[:1]:
            if group.growth(resource) > 0:
                yield f"{group.template} on {group.arch}: {resource} {group.figure(resource)}"


def size(count: int) -> str:
    """Returns bytes as '812 B', '4.2 KiB' or '80.0 MiB': the units in which a budget is written."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.{2 if power == 30 else 1}f} {unit}"
    return f"{count} B"


def size_change(old: int | None, new: int | None) -> str:
    """Returns '1.0 MiB -> 1.2 MiB', or the one size that there is."""
    return " -> ".join(dict.fromkeys(size(count) for count in (old, new) if count is not None))
