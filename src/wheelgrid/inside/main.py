"""The entry point: read job.json, do its task, write result.json."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from . import building, testing
from .processes import adopt_orphans, end_descendants, end_with_caller
from .workspace import ProblemError, Workspace

TASKS = {
    "compile-bytecode": building.compile_bytecode,
    "version": building.run_version_command,
    "build": building.build,
    "test": testing.run_suite,
}


def main() -> None:
    root = Path(sys.argv[1])
    os.umask(0o022)
    adopt_orphans()
    end_with_caller(root / "alive")
    job = json.loads((root / "job.json").read_text(encoding="utf-8"))
    try:
        result = TASKS[job["task"]](Workspace(root, job))
    except ProblemError as error:
        result = error.result
    finally:
        end_descendants(os.getpid())
    (root / "result.json").write_text(json.dumps(result), encoding="utf-8")
