"""Finding the host's own CUDA toolkit, and what it lacks that the pinned one has."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wheelgrid.machine.host import Machine
from wheelgrid.model.axes import cuda_version

# A framework's headers include these, so a toolkit that has only the compiler builds few extensions.
_LIBRARY_HEADERS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h", "cufft.h", "curand.h")


@dataclass(frozen=True)
class HostCuda:
    home: Path
    missing_headers: tuple[str, ...]


def find_host_cuda(machine: Machine, cuda: str, output_of: Callable[..., str]) -> HostCuda | None:
    """Returns the most complete toolkit of this version. `output_of` runs a program, and is empty if that fails."""
    version = cuda_version(cuda)
    homes = [machine.environ.get("CUDA_HOME"), f"/usr/local/cuda-{version}", "/usr/local/cuda"]
    if on_path := shutil.which("nvcc", path=machine.environ.get("PATH")):
        homes.append(str(Path(on_path).resolve().parent.parent))
    found = []
    for home in map(Path, filter(None, homes)):
        release = re.search(r"release ([0-9.]+),", output_of(f"{home}/bin/nvcc", "--version"))
        if release and release[1] == version and (home / "include/cuda_runtime.h").exists():
            missing = tuple(name for name in _LIBRARY_HEADERS if not (home / "include" / name).exists())
            found.append(HostCuda(home, missing))
    return min(found, key=lambda toolkit: len(toolkit.missing_headers), default=None)
