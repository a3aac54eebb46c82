"""The entry point: read job.json, do its task, write result.json."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import building, gpu_probe, preflight, testing
from .build_tasks import Build, CompileBytecode, PrintVersion
from .job import Job
from .processes import adopt_orphans, end_descendants, end_with_caller
from .test_tasks import ImportAsUser, ProbeGpu, RunSuite
from .workspace import ProblemError, Result, Workspace

TASKS: dict[type, Callable[[Workspace[Any]], Result]] = {
    CompileBytecode: building.compile_bytecode,
    PrintVersion: building.run_version_command,
    Build: building.build,
    ImportAsUser: preflight.import_as_user,
    RunSuite: testing.run_suite,
    ProbeGpu: gpu_probe.run_kernel,
}


def main() -> None:
    """Does the job in the work folder that the first argument names."""
    root = Path(sys.argv[1])
    os.umask(0o022)
    adopt_orphans()
    end_with_caller(root / "alive")
    job = Job.read(root / "job.json")
    try:
        result = TASKS[type(job.task)](Workspace(root, job, job.task))
    except ProblemError as error:
        result = error.result
    finally:
        end_descendants(os.getpid())
    (root / "result.json").write_text(json.dumps(result), encoding="utf-8")
