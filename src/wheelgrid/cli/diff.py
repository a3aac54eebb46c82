"""The diff command, and the short form of a comparison that runs print too."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wheelgrid.base.errors import CellError, ConfigError
from wheelgrid.base.words import counted
from wheelgrid.cli.screen import Screen
from wheelgrid.model.comparison import RESOURCES, Comparison, KernelGroup
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.runs.request import Request

if TYPE_CHECKING:
    from wheelgrid.steps.audit.diff.wheels import Diff

KERNEL_HEADER = ("kernel", "change", "arch", *RESOURCES)
_GROUPS_SHOWN, _FILES_SHOWN, _NAME_WIDTH = 15, 5, 48


def diff(arguments: Namespace, request: Request, screen: Screen) -> int:
    """Compares two wheels, or the wheels of two run folders. A difference is no failure."""
    from wheelgrid.steps.audit.diff.wheels import diff_wheels

    old, new = arguments.old, arguments.new
    for path in (old, new):
        if not path.exists():
            raise ConfigError(f"{path} does not exist.", "Give two wheels, or two run folders.")
    if old.is_dir() != new.is_dir():
        raise ConfigError("One is a folder and the other is not.", "Give two wheels, or two run folders.")
    if not old.is_dir():
        found = diff_wheels(old, new)
        _show(screen, found.summary(whole=arguments.all), whole=arguments.all)
        screen.answer_at_length(found.as_json())
        return 0
    before, after = (_wheels_in(RunFolder(path), request.cells) for path in (old, new))
    if not (shared := [cell for cell in after if cell in before]):
        raise ConfigError(
            f"{old} and {new} have no built cell in common.", "To compare different cells, give their two wheels."
        )
    diffs = {cell: diff_wheels(before[cell], after[cell]) for cell in shared}
    for cell, found in diffs.items():
        screen.say((cell, "bold"))
        _show(screen, found.summary(whole=arguments.all), whole=arguments.all)
        screen.say()
    alone = {"only_old": sorted(before.keys() - after.keys()), "only_new": sorted(after.keys() - before.keys())}
    for folder, cells in zip((old, new), alone.values(), strict=True):
        if cells:
            screen.say((f"Only {folder} has a wheel for {', '.join(cells)}.", "yellow"))
    sides = {cell: {"old": found.old.model_dump(), "new": found.new.model_dump()} for cell, found in diffs.items()}
    screen.answer_at_length({"cells": sides, **alone, **_lists_of_all(diffs)})
    return 0


def _wheels_in(folder: RunFolder, globs: Sequence[str]) -> dict[str, Path]:
    from wheelgrid.base.files import sha256_of_file
    from wheelgrid.steps.plan.cells import select

    if not folder.plan_file.is_file():
        raise ConfigError(f"{folder.path} holds no run.", "Give two wheels, or two folders that have a plan.json.")
    folder.hold()
    records, wheels = folder.read_records(), {}
    for cell in select([cell.id for cell in folder.read_plan().cells], globs or ["*"], f"--cell, in {folder.path}"):
        if (record := records.get(cell)) and record.wheel:
            wheels[cell] = path = folder.wheel_file(record)
            if not path.is_file() or sha256_of_file(path) != record.wheel.sha256:
                raise CellError(f"{path} is missing, or is not the wheel that was built.", "Fetch the folder again.")
    return wheels


def _lists_of_all(diffs: Mapping[str, "Diff"]) -> dict[str, Iterator[dict[str, Any]]]:
    def of_cell(cell: str, key: str) -> Iterator[dict[str, Any]]:
        return ({**item, "cell": cell} for item in diffs[cell].lists()[key])

    keys = next(iter(diffs.values())).lists()
    return {key: chain(*(of_cell(cell, key) for cell in diffs)) for key in keys}


def kernel_row(group: KernelGroup) -> list[str]:
    """Returns a group's row under KERNEL_HEADER. The figures are those of its worst instance and architecture."""
    title = group.title
    # Namespaces give way first.
    while len(title) > _NAME_WIDTH and "::" in title:
        title = title.partition("::")[2]
    title = title if len(title) <= 2 * _NAME_WIDTH else f"...{title[-2 * _NAME_WIDTH :]}"
    arch = group.arch + (f" +{len(group.archs) - 1}" if len(group.archs) > 1 else "")
    return [title, group.change, arch, *map(group.figure, RESOURCES)]


def _show(screen: Screen, comparison: Comparison, *, whole: bool) -> None:
    for name, side in (("old", comparison.old), ("new", comparison.new)):
        screen.say(f"{name}: {side.wheel}, with {counted(side.kernels, 'kernel')}")
    screen.say((f"{comparison.headline[0].upper()}{comparison.headline[1:]}.", "bold"))
    kernels = [kernel_row(group) for group in comparison.groups[: None if whole else _GROUPS_SHOWN]]
    files = [(file.name, file.change, file.figure) for file in comparison.files[: None if whole else _FILES_SHOWN]]
    tables: list[tuple[Sequence[str], Sequence[Sequence[str]], int]] = [
        (KERNEL_HEADER, kernels, comparison.group_count),
        (("file", "change", "size"), files, comparison.file_count),
    ]
    for header, rows, total in tables:
        if rows:
            screen.say()
            screen.table(header, rows)
        if total > len(rows):
            screen.say(f"and {total - len(rows):,} more, which --all lists")
    for line in [""] * bool(comparison.interface) + [*comparison.interface]:
        screen.say(line)
