"""Resolving the built wheel's own requirements, under the lock."""

from dataclasses import asdict, replace
from pathlib import Path

from wheelgrid.base.errors import CellError
from wheelgrid.base.files import sha256_of_value
from wheelgrid.environment.context import Run
from wheelgrid.machine.host import Machine
from wheelgrid.model.config.settings import DEFAULT_SUITE
from wheelgrid.model.records import Cell, Pin
from wheelgrid.model.wheelfile import read_metadata
from wheelgrid.packages.download import download_dependency
from wheelgrid.packages.resolve import Needs, resolve


def resolve_dependencies(run: Run, cell: Cell, wheel: Path, framework: Path | None) -> dict[str, tuple[Pin, ...]]:
    """For each suite: all that the wheel and the framework need, at that suite's locked versions."""
    locked = run.lock.cells[cell.id]
    assert locked.build
    requirements = read_metadata(wheel, wheel.name).requires
    metadata = read_metadata(framework, framework.name) if framework else None
    environments = locked.suites or {DEFAULT_SUITE: locked.build}
    resolved = {}
    for name, environment in environments.items():
        needs = Needs.of(cell.settings, run.checkout, environment.glibc, requirements, metadata)
        built = (download_dependency(run.machine, pin) for pin in environment.packages if pin.source)
        fixed = tuple(read_metadata(path, path.name) for path in built)
        resolved[name] = _resolve(run.machine, replace(needs, constraints=environment.packages, fixed=fixed))
    return resolved


def _resolve(machine: Machine, needs: Needs) -> tuple[Pin, ...]:
    locked = {pin.name: pin for pin in needs.constraints}
    question = [asdict(needs.target), needs.requirements, needs.framework and asdict(needs.framework)]
    key = "needs-" + sha256_of_value([question, [pin.sha256 for pin in needs.constraints]])
    if isinstance(names := machine.cache.recall(key), list):
        return tuple(locked[name] for name in names)
    try:
        pins = resolve(machine, needs)
    except CellError as error:
        raise CellError(
            f"The wheel's own requirements do not fit the lock: {' '.join(error.problem.splitlines())}",
            "Correct them, or repeat them in test.requires so that the lock allows for them.",
        ) from error
    # An answer that the lock alone decides cannot change, so the index need not be asked again.
    if all(pin.name in locked for pin in pins):
        machine.cache.remember(key, [pin.name for pin in pins])
    return tuple(locked.get(pin.name, pin) for pin in pins)
