"""Where a cell's compile time went."""

import htpy as h

from wheelgrid.base.words import counted, duration
from wheelgrid.model.comparison import size
from wheelgrid.model.compiles import CompiledFile
from wheelgrid.model.records import BuiltWheel
from wheelgrid.report.markup import table

_MOST_FILES = 10


def slowest_files(wheel: BuiltWheel | None) -> h.Node:
    """Returns a table of the files that took longest, with why each missed the cache."""
    if not wheel or not wheel.files:
        return None
    note = f"{counted(len(wheel.files), 'file')} compiled, and {wheel.cached_objects} from the cache."
    header = ("file", "time", "peak memory", "steps from the cache", "why it was compiled")
    return h.h3["Slowest files"], h.p(".quiet")[note], table(header, map(_row, wheel.files[:_MOST_FILES]), "changes")


def _row(file: CompiledFile) -> list[h.Node]:
    steps = f"{file.steps_cached} of {file.steps_cached + len(file.steps_run)}" if file.steps_run else "-"
    return [
        h.code[file.source],
        duration(file.seconds),
        size(file.peak_memory),
        steps,
        file.missed_because or "no cache",
    ]
