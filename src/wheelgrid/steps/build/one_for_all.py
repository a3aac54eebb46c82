"""Building a wheel that serves many Pythons once, with the oldest of them: an abi3 wheel, or one tagged py3."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from packaging.utils import parse_wheel_filename

from wheelgrid.base.errors import CellError
from wheelgrid.base.files import copy_atomically
from wheelgrid.environment.context import Run
from wheelgrid.machine.steplog import StepLog
from wheelgrid.model.axes import is_free_threaded, python_version
from wheelgrid.model.records import BuiltWheel, Cell, Pin
from wheelgrid.model.runfolder import PATCH, RunFolder
from wheelgrid.packages.download import download
from wheelgrid.packages.index import ANY_GLIBC, Target

# Leaves a cell's wheel in its folder.
Builder = Callable[[Run, Cell, Pin | None], BuiltWheel]
_ASKS_FOR_ABI3 = re.compile(rb"py[-_]limited[-_]api|py-api|limited-api")


def wheel_for(run: Run, cell: Cell, framework: Pin | None, build: Builder, log: StepLog) -> BuiltWheel:
    """Returns the wheel of the same cell with the oldest Python whose tags allow that, and else the cell's own.

    Only a finished wheel shows its tags, so a guess decides whose is built first.
    """
    older = _with_older_pythons(run, cell)
    if older and _likely_serves(run, cell) and (shared := _borrow(run, cell, older.pop(0), build, log)):
        return shared
    own = _build(run, cell, framework, build)
    # A package may use the stable ABI only from some Python on.
    for other in older if _serves(own.name, cell) else ():
        if shared := _borrow(run, cell, other, build, log):
            if shared.name != own.name:
                (run.folder.cell_folder(cell.id) / own.name).unlink()
            return shared
    return own


def _with_older_pythons(run: Run, cell: Cell) -> list[Cell]:
    """The cells that build the same but for an older Python, oldest first. Free-threaded ones count as newest."""

    def built_from(cell: Cell) -> object:
        settings, locked = cell.settings, run.lock.cells.get(cell.id)
        version = locked and locked.build and [locked.framework and (locked.framework.name, locked.framework.version)]
        return {**settings.axes, "python": None}, settings.package, settings.build, version

    def age(cell: Cell) -> tuple[bool, tuple[int, int]]:
        return is_free_threaded(cell.python), python_version(cell.python)

    wanted = built_from(cell)
    older = (other for other in run.plan.cells if other.cuda == cell.cuda and age(other) < age(cell))
    return sorted((other for other in older if built_from(other) == wanted), key=age)


def _serves(wheel: str, cell: Cell) -> bool:
    """Whether the cell's Python installs a wheel of this name, by a tag that is not for one Python alone."""
    tags = (t for t in parse_wheel_filename(wheel)[3] if t.abi.startswith("abi3") or t.interpreter.startswith("py"))
    return Target(cell.python, cell.arch, ANY_GLIBC).rank(tags) is not None


def _last_name(run: Run, cell: Cell) -> str:
    """The fact that holds the name of the package's latest wheel, whichever cell built it."""
    return run.fact_about(cell.changed(id="any"), "wheel-name")


def _likely_serves(run: Run, cell: Cell) -> bool:
    # A replay plans another Python's cell only if the record has its wheel.
    if run.options.source_date_epoch:
        return True
    if isinstance(name := run.machine.cache.recall(_last_name(run, cell)), str):
        return _serves(name, cell)
    package = cell.settings.package
    files = (
        run.checkout / package.path / n for n in (package.setup_script or "setup.py", "setup.cfg", "pyproject.toml")
    )
    return not is_free_threaded(cell.python) and any(
        f.is_file() and _ASKS_FOR_ABI3.search(f.read_bytes()) for f in files
    )


def _build(run: Run, cell: Cell, framework: Pin | None, build: Builder) -> BuiltWheel:
    wheel = build(run, cell, framework)
    if not is_free_threaded(cell.python):
        run.machine.cache.remember(_last_name(run, cell), wheel.name)
    return wheel


def _borrow(run: Run, cell: Cell, other: Cell, build: Builder, log: StepLog) -> BuiltWheel | None:
    """Gets an older Python's wheel as that cell would, so it need not have run, or even be selected."""
    log.say(f"One wheel may serve every Python, so that of {other.id} is tried.")
    folder, pin = run.folder.cell_folder(cell.id), run.lock.cells[other.id].framework
    with run.machine.cache.scratch() as scratch:
        aside = RunFolder(scratch)
        aside.cell_folder(other.id).mkdir(parents=True)
        if (folder / PATCH).exists():
            copy_atomically(folder / PATCH, aside.cell_folder(other.id) / PATCH)
        try:
            wheel = _build(replace(run, folder=aside), other, pin and download(run.machine, pin)[0], build)
        except CellError as error:
            # That cell reports it. This one may still show whether its own Python is affected.
            log.say(f"It cannot be built: {error.problem}")
            return None
        if not _serves(wheel.name, cell):
            log.say(f"{wheel.name} is not for Python {cell.python}.")
            return None
        for file in filter(Path.is_file, aside.cell_folder(other.id).iterdir()):
            copy_atomically(file, folder / file.name)
    return wheel.changed(python=other.python)
