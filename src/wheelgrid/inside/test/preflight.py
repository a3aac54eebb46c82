"""Checks before any test: of the driver, so that a broken host is not taken for a broken wheel, and of the import."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..build.driver_stub import offer_driver_stub
from ..workspace import ProblemError, Result, Workspace, say
from .tasks import Import, ImportAsUser, OnGpus

_ASK_DRIVER = """\
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
count, version = ctypes.c_int(), ctypes.c_int()
status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
driver.cuDriverGetVersion(ctypes.byref(version))
print(status, count.value, version.value // 1000, int(hasattr(driver, "cuDevicePrimaryCtxGetState")))
"""
_IMPORT = """\
def loaded():
    with open("/proc/self/maps", errors="replace") as maps:
        return {{line.split(None, 5)[-1].strip() for line in maps}}
{framework}
before = loaded()
open("framework-imported", "w").close()
{package}
with open("libraries", "w", errors="replace") as file:
    file.write("\\n".join(sorted(loaded() - before)))
"""
# One of a namespace's modules may need an extra, but not all of them.
_IMPORT_OPTIONAL = """\
optional, errors = {optional!r}, {{}}
for name in optional:
    try:
        __import__(name)
    except ModuleNotFoundError as error:
        if not error.name or error.name.partition(".")[0] == name.partition(".")[0]:
            raise
        errors[name] = error
        if len(errors) == len(optional):
            raise
with open("not-imported", "w") as file:
    file.writelines(f"{{name}} {{error.name}}\\n" for name, error in errors.items())
"""
_NO_GPU = 77
_IMPORT_SECONDS = 1800
# CUDA's errors where a forward-compatibility package does not fit the host's driver or GPU.
_COMPAT_ERRORS = (803, 804)
_DOCTOR = "Run `wheelgrid doctor --gpu` on this host."


def check_driver(workspace: Workspace[Any], task: OnGpus) -> bool:
    """Raises unless the driver shows the leased GPUs. Returns whether it can tell if a process has used one."""
    env = workspace.env
    env["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpu_groups)
    leased = sum(len(group.split(",")) for group in task.gpu_groups)
    if not leased:
        return False
    status, count, major, can_tell = _ask_driver(workspace)
    if status in _COMPAT_ERRORS and "/compat" in env.get("LD_LIBRARY_PATH", ""):
        say("The image's forward-compatibility libcuda does not fit this host, so the host's own is used.")
        env["LD_LIBRARY_PATH"] = ":".join(path for path in env["LD_LIBRARY_PATH"].split(":") if "/compat" not in path)
        status, count, major, can_tell = _ask_driver(workspace)
    if status or count != leased:
        raise _host_fault(f"The driver shows {count} of the {leased} leased GPUs (CUDA error {status}).")
    if major < task.cuda_major:
        raise _host_fault(f"The driver supports CUDA {major}, but the cell needs CUDA {task.cuda_major}.")
    return bool(can_tell)


def _ask_driver(workspace: Workspace[Any]) -> list[int]:
    try:
        command = [workspace.python, "-c", _ASK_DRIVER]
        asked = subprocess.run(command, env=workspace.env, capture_output=True, timeout=300)
    except subprocess.TimeoutExpired:
        raise _host_fault("The NVIDIA driver does not answer.") from None
    if asked.returncode:
        raise _host_fault("The NVIDIA driver's libcuda.so.1 cannot be loaded where the tests run.")
    return [int(word) for word in asked.stdout.split()[-4:]]


def _host_fault(problem: str) -> ProblemError:
    return ProblemError(f"{problem}\n{_DOCTOR}", infrastructure=True)


def check_imports(workspace: Workspace[Any], task: Import, optional: Sequence[str]) -> list[str]:
    """Imports the framework and then the modules, away from the checkout. Returns the files that the modules loaded."""
    framework, home = workspace.job.framework, workspace.root / "home"
    # An extension's symbols often resolve only once its framework is loaded.
    first = [f"import {name}" for name in (framework.modules[:1] if framework else [])]
    then = [f"import {name}" for name in task.imports]
    asks_for_gpu = task.gpu_groups and task.gpu_count
    if not then and not asks_for_gpu:
        return []
    say("+ " + "; ".join(first + then))
    if optional := [name for name in optional if name in task.imports]:
        then = [f"import {name}" for name in task.imports if name not in optional]
        then.append(_IMPORT_OPTIONAL.format(optional=optional))
    first += [f"if not {task.gpu_count}: raise SystemExit({_NO_GPU})"] if asks_for_gpu else []
    script = _IMPORT.format(framework="\n".join(first), package="\n".join(then))
    try:
        command = [workspace.python, "-X", "faulthandler", "-c", script]
        ended = subprocess.run(command, cwd=home, env=workspace.env, stdin=subprocess.DEVNULL, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ProblemError("Importing the package hung.\nReplay the cell with --shell to see where.") from None
    if framework and asks_for_gpu and ended.returncode == _NO_GPU:
        raise _host_fault(f"The driver shows the GPU, but {framework.name} does not see it.")
    if ended.returncode:
        raise ProblemError(exit_code=ended.returncode)
    if not (home / "libraries").exists():
        raise ProblemError("Importing the package ended the process.\nTake out its call of exit.")
    return (home / "libraries").read_text().splitlines()


def import_as_user(workspace: Workspace[ImportAsUser]) -> Result:
    """Imports the wheel without the checkout or the CUDA toolkit, and names any toolkit library that it loads."""
    task, env = workspace.task, workspace.env
    env.pop("PYTHONPATH", None)
    check_driver(workspace, task)
    if task.driver_stub:
        offer_driver_stub(workspace)
    homes = [os.path.realpath(home) for home in (env.get("CUDA_HOME"), *Path("/usr/local").glob("cuda*")) if home]
    # A toolkit that the distribution has put into /usr cannot be told from the system.
    toolkits = tuple(f"{home}/" for home in homes if home not in ("/", "/usr", "/usr/local") and not task.keep_toolkit)

    def is_toolkits(path: str) -> bool:
        return f"{os.path.realpath(path)}/".startswith(toolkits) and "/compat" not in path

    whole_path = env.get("LD_LIBRARY_PATH", "")
    env["LD_LIBRARY_PATH"] = ":".join(path for path in whole_path.split(":") if not is_toolkits(path))
    if workspace.job.shell:
        workspace.open_shell([f"(cd ../home && python -c 'import {', '.join(task.imports)}')"])
    try:
        loaded = check_imports(workspace, task, task.optional_imports)
    except ProblemError:
        if (workspace.root / "home/framework-imported").exists() or env["LD_LIBRARY_PATH"] == whole_path:
            raise
        say("The framework itself needs the CUDA toolkit, so its users have one.")
        env["LD_LIBRARY_PATH"] = whole_path
        check_imports(workspace, task, task.optional_imports)
        loaded = []
    names = (Path(path).name for path in loaded if path.startswith("/") and is_toolkits(path))
    left_out = workspace.root / "home/not-imported"
    lines = left_out.read_text().splitlines() if left_out.exists() else []
    return {
        "toolkit_libraries": [name for name in names if re.match(r"lib(cu(?!da\.)|nv|nccl|npp)", name)],
        "not_imported": dict(line.split(" ", 1) for line in lines),
    }
