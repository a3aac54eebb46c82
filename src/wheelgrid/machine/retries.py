"""Retrying after the machine's faults. The package's would only fail again, or be hidden."""

from collections.abc import Callable
from typing import TypeVar

from wheelgrid.base.errors import InfrastructureError, from_os_error
from wheelgrid.machine.host import Machine
from wheelgrid.machine.progress import Notice
from wheelgrid.machine.steplog import StepLog

Result = TypeVar("Result")


def with_retries(
    machine: Machine, cell_id: str, log: StepLog, work: Callable[[], Result], final: tuple[type[Exception], ...] = ()
) -> Result:
    """An error of a `final` kind is raised at once."""
    for _ in range(machine.runner.retries):
        try:
            return _once(work)
        except final:
            raise
        except InfrastructureError as error:
            machine.check_stop()
            machine.emit(Notice(f"Retrying after: {machine.redact(error.problem).splitlines()[0]}", cell_id))
            log.say(f"==== Retrying after: {error.problem}")
            machine.stop.wait(1)
    return _once(work)


def _once(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except OSError as error:
        raise from_os_error(error) from error
