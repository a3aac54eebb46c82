"""Finding this host's GPUs, and leasing them across all its processes."""

import fcntl
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.base.files import sha256_of_value
from wheelgrid.machine.host import Machine


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    model: str
    capability: str
    driver: str


def usable_gpus(machine: Machine) -> list[Gpu]:
    """Those that nvidia-smi lists, within CUDA_VISIBLE_DEVICES and the runner file."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,compute_cap,driver_version", "--format=csv,noheader"]
    env = {name: machine.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in machine.environ}
    try:
        listing = subprocess.run(query, env=env, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([field.strip() for field in line.split(",")] for line in listing.splitlines())
    gpus = [Gpu(*row) for row in rows if len(row) == 5]
    if (visible := machine.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # As CUDA does, stop at the first entry that names no GPU.
        found = takewhile(bool, (_named(gpus, name) for name in visible.split(",")))
        gpus = list(dict.fromkeys(gpu for matches in found for gpu in matches))
    if machine.runner.gpus is not None:
        allowed = {gpu for name in machine.runner.gpus for gpu in _named(gpus, name)}
        gpus = [gpu for gpu in gpus if gpu in allowed]
    return gpus


def _named(gpus: Sequence[Gpu], name: str) -> list[Gpu]:
    name = name.strip()
    return [gpu for gpu in gpus if name == gpu.index or (name.startswith("GPU-") and gpu.uuid.startswith(name))]


@contextmanager
def lease(machine: Machine, gpus: Sequence[Gpu], each: int, workers: int) -> Iterator[list[list[Gpu]]]:
    """Waits for `each` GPUs, then takes as many for further workers as are free.

    A lease is a file lock, which the kernel frees when its holder dies.
    """
    if not each:
        yield []
        return
    folder = Path(machine.runner.gpu_locks)
    with ExitStack() as held:
        # Runs that want the same GPUs wait in line, so that a large request is not starved by small ones.
        with ExitStack() as line:
            while not _try_lock(folder / f"line-{sha256_of_value(sorted(g.uuid for g in gpus))[:16]}", line):
                _pause(machine)
            while not (first := _take_free(folder, gpus, each, held)):
                _pause(machine)
            groups = [first]
            while len(groups) < workers and (group := _take_free(folder, gpus, each, held)):
                groups.append(group)
        yield groups


def _take_free(folder: Path, gpus: Sequence[Gpu], count: int, held: ExitStack) -> list[Gpu]:
    with ExitStack() as trial:
        group: list[Gpu] = []
        for gpu in gpus:
            if len(group) < count and _try_lock(folder / gpu.uuid, trial):
                group.append(gpu)
        if len(group) < count:
            return []
        held.push(trial.pop_all())
        return group


def _pause(machine: Machine) -> None:
    machine.stop.wait(0.1)
    machine.check_stop()


def _try_lock(path: Path, held: ExitStack) -> bool:
    try:
        # Every user of the host must be able to add and open these files.
        with suppress(FileExistsError):
            path.parent.mkdir(parents=True)
            path.parent.chmod(0o1777)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o644)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise InfrastructureError(
            f"Cannot lease GPUs in {path.parent}: {error.strerror}.", "Set gpu-locks in the runner file."
        ) from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    held.callback(os.close, descriptor)
    return True
