"""Checks before any test, so that a broken host is not taken for a broken wheel."""

from __future__ import annotations

import subprocess

from .test_tasks import RunSuite
from .workspace import ProblemError, Workspace, say

_ASK_DRIVER = """\
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
count, version = ctypes.c_int(), ctypes.c_int()
status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
driver.cuDriverGetVersion(ctypes.byref(version))
print(status, count.value, version.value // 1000)
"""
_NO_GPU = 77


def check_driver(workspace: Workspace[RunSuite]) -> None:
    leased = len([device for group in workspace.task.gpu_groups for device in group.split(",")])
    if not leased:
        return
    asked = subprocess.run([workspace.python, "-c", _ASK_DRIVER], env=workspace.env, capture_output=True)
    if asked.returncode:
        problem = "The NVIDIA driver's libcuda.so.1 cannot be loaded where the tests run."
    else:
        status, count, major = map(int, asked.stdout.split())
        needed = workspace.task.cuda_major
        if status or count != leased:
            problem = f"The driver shows {count} of the {leased} leased GPUs (CUDA status {status})."
        elif major < needed:
            problem = f"The driver supports CUDA {major}, but the cell needs CUDA {needed}."
        else:
            return
    raise ProblemError(f"{problem}\nRun `wheelgrid doctor` on this host.", infrastructure=True)


def check_imports(workspace: Workspace[RunSuite]) -> None:
    task = workspace.task
    framework = workspace.job.framework
    # An extension's symbols often resolve only once its framework is loaded.
    lines = [f"import {name}" for name in (framework.modules[:1] if framework else [])]
    if task.gpu_groups and task.gpu_count:
        lines.append(f"if not {task.gpu_count}: raise SystemExit({_NO_GPU})")
    lines += [f"import {name}" for name in task.imports]
    say("+ " + "; ".join(line for line in lines if line.startswith("import")))
    command = [workspace.python, "-X", "faulthandler", "-c", "\n".join(lines)]
    try:
        ended = subprocess.run(command, cwd=workspace.root / "home", env=workspace.env, timeout=max(task.timeout, 120))
    except subprocess.TimeoutExpired:
        raise ProblemError("Importing the package hung.\nReplay the cell with --shell to see where.") from None
    if framework and ended.returncode == _NO_GPU:
        raise ProblemError(
            f"The driver shows the GPU, but {framework.name} does not see it.\nRun `wheelgrid doctor` on this host.",
            infrastructure=True,
        )
    if ended.returncode:
        raise ProblemError(exit_code=ended.returncode)
