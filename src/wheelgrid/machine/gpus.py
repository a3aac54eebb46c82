"""Finding this host's GPUs, and leasing them across all its processes."""

import fcntl
import logging
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.base.files import sha256_of_value
from wheelgrid.base.words import counted
from wheelgrid.machine.host import Machine

_log = logging.getLogger(__name__)
# So that CUDA numbers the GPUs as nvidia-smi does.
CUDA_VARIABLES = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    model: str
    capability: str
    driver: str


class DriverError(InfrastructureError):
    """The host has an NVIDIA driver, and it does not work."""


def usable_gpus(machine: Machine) -> list[Gpu]:
    """The GPUs and MIG devices within CUDA_VISIBLE_DEVICES and the runner file. Raises DriverError."""
    visible, allowed = machine.environ.get("CUDA_VISIBLE_DEVICES"), machine.runner.gpus
    if visible == "" or allowed == ():
        return []
    gpus = _list_gpus(machine.environ)
    if visible is not None:
        # As CUDA does, stop at the first entry that names no GPU.
        found = takewhile(bool, (_named(gpus, name) for name in visible.split(",")))
        gpus = list(dict.fromkeys(gpu for matches in found for gpu in matches))
    if allowed is not None:
        gpus = [gpu for gpu in gpus if any(gpu in _named(gpus, name) for name in allowed)]
    for gpu in gpus:
        if not re.fullmatch(r"[0-9]+\.[0-9]+", gpu.capability):
            raise DriverError(
                f"nvidia-smi gives {gpu.capability} as the architecture of GPU {gpu.index} ({gpu.model}).",
                "Reset that GPU or reload the driver, or leave it out of gpus in the runner file.",
            )
    return gpus


def _list_gpus(environ: Mapping[str, str]) -> list[Gpu]:
    table = _ask_driver(environ, "--query-gpu=index,uuid,name,compute_cap,driver_version", "--format=csv,noheader")
    rows = ([field.strip() for field in line.split(",")] for line in table.splitlines())
    whole = [Gpu(*row) for row in rows if len(row) == 5]
    # A GPU in MIG mode runs nothing itself. Only this listing has its parts, each under its GPU.
    parts, parent = defaultdict(list), ""
    for line in _ask_driver(environ, "-L").splitlines() if whole else ():
        if match := re.match(r"GPU ([0-9]+):", line):
            parent = match[1]
        elif match := re.match(r"\s+(MIG \S+)\s+Device\s+([0-9]+): \(UUID: (MIG-[\w-]+)\)", line):
            parts[parent].append(match.groups())
    return [
        device
        for gpu in whole
        for device in [
            replace(gpu, index=f"{gpu.index}:{number}", uuid=uuid, model=f"{gpu.model} {profile}")
            for profile, number, uuid in parts[gpu.index]
        ]
        or [gpu]
    ]


def _ask_driver(environ: Mapping[str, str], *arguments: str) -> str:
    """Through nvidia-smi and not NVML's binding, since a call into a hung driver never returns."""
    env = {name: environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in environ}
    _log.debug("run nvidia-smi %s", " ".join(arguments))
    try:
        ended = subprocess.run(["nvidia-smi", *arguments], env=env, capture_output=True, errors="replace", timeout=60)
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.TimeoutExpired) as error:
        said = str(error)
    else:
        said = " ".join(f"{ended.stdout} {ended.stderr}".split())
        if not ended.returncode or "No devices were found" in said:
            return ended.stdout
    raise DriverError(
        f"The NVIDIA driver does not work; nvidia-smi says: {said[:300] or 'nothing'}",
        "After an upgrade of the driver, reboot the host. Building needs no driver.",
    )


def _named(gpus: Sequence[Gpu], name: str) -> list[Gpu]:
    name = name.strip()
    if name.startswith(("GPU-", "MIG-")):
        return [gpu for gpu in gpus if gpu.uuid.startswith(name)]
    return [gpu for gpu in gpus if name in (gpu.index, gpu.index.partition(":")[0])]


def visible_as(groups: Sequence[Sequence[Gpu]], *, renumbered: bool) -> list[str]:
    """Each group as CUDA_VISIBLE_DEVICES lists it. A container numbers the GPUs that it is given from 0."""
    whole = sorted((gpu for group in groups for gpu in group if gpu.index.isdecimal()), key=lambda gpu: int(gpu.index))
    names = {gpu: str(number) if renumbered else gpu.index for number, gpu in enumerate(whole)}
    return [",".join(names.get(gpu, gpu.uuid) for gpu in group) for group in groups]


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
            queue, what = (
                folder / f"line-{sha256_of_value(sorted(g.uuid for g in gpus))[:16]}",
                counted(each, "free GPU"),
            )
            machine.waiter.until(lambda: _try_lock(queue, line), what)
            groups = [machine.waiter.until(lambda: _take_free(folder, gpus, each, held), what)]
            while len(groups) < workers and (group := _take_free(folder, gpus, each, held)):
                groups.append(group)
        _log.debug("leased GPUs %s", [[gpu.index for gpu in group] for group in groups])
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
