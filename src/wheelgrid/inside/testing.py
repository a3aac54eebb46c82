"""Running one suite against the installed wheel."""

from __future__ import annotations

import queue
import resource
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .batch import Batch, pytest_options, run_batch
from .preflight import check_driver, check_imports
from .test_tasks import RunSuite
from .workspace import Result, Workspace


def run_suite(workspace: Workspace[RunSuite]) -> Result:
    task = workspace.task
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _install_helpers(workspace)
    workspace.env["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpu_groups)
    if workspace.job.shell:
        plain = shlex.join(["pytest", *pytest_options(workspace), *(task.only or task.paths)])
        workspace.env.update(WHEELGRID_JUNIT=f"{workspace.root}/tmp/junit.xml", WHEELGRID_FILE=" ".join(task.paths[:1]))
        workspace.open_shell([*workspace.job.before, task.command or plain])
    check_driver(workspace)
    workspace.run_before_commands()
    check_imports(workspace)
    if task.coverage:
        _start_coverage(workspace)
    batches = _run_batches(workspace)
    if task.coverage:
        _combine_coverage(workspace)
    workspace.check_framework("the tests")
    return {
        "outcomes": [outcome for batch in batches for outcome in batch.outcomes.values()],
        "problems": [problem for batch in batches for problem in batch.problems],
        "skip_entries_used": sorted({entry for batch in batches for entry in batch.skip_entries_used}),
        "empty_paths": [path for path in task.paths if not any(_touches(batch, path) for batch in batches)],
        "unexplained_exit": next((batch.unexplained_exit for batch in batches if batch.unexplained_exit), 0),
    }


def _touches(batch: Batch, path: str) -> bool:
    return any(test_id.startswith(path) for test_id in batch.outcomes)


def _install_helpers(workspace: Workspace[RunSuite]) -> None:
    here = Path(__file__).parent
    shutil.copy(here / "pytest_plugin.py", workspace.site / "wheelgrid_pytest.py")
    shutil.copy(here / "import_guard.py", workspace.site / "wheelgrid_import_guard.py")
    (workspace.site / "wheelgrid.pth").write_text("import wheelgrid_import_guard as guard; guard.install()\n")
    # Folders, since a suite may name more files than a variable holds.
    paths = (workspace.source / path.partition("::")[0] for path in workspace.task.paths)
    workspace.env.update(
        WHEELGRID_MODULES=",".join(workspace.task.modules),
        WHEELGRID_SOURCE=str(workspace.source),
        WHEELGRID_TEST_FOLDERS="\n".join(sorted({str(path if path.is_dir() else path.parent) for path in paths})),
    )


def _run_batches(workspace: Workspace[RunSuite]) -> list[Batch]:
    task = workspace.task
    groups = task.gpu_groups
    if task.isolate != "file":
        return [run_batch(workspace, [*task.paths], [*groups])]
    free: queue.Queue[list[str]] = queue.Queue()
    for devices in [[group] for group in groups] or [[]] * task.workers:
        free.put(devices)

    def run_file(path: str) -> Batch:
        devices = free.get()
        try:
            return run_batch(workspace, [path], devices)
        finally:
            free.put(devices)

    with ThreadPoolExecutor(free.qsize()) as pool:
        return list(pool.map(run_file, task.paths))


def _start_coverage(workspace: Workspace[RunSuite]) -> None:
    folder = workspace.root / "coverage"
    folder.mkdir(exist_ok=True)
    packages = ",".join(workspace.task.modules)
    (folder / "settings").write_text(f"[run]\nparallel = true\ndata_file = {folder}/data\nsource_pkgs = {packages}\n")
    (workspace.site / "wheelgrid_coverage.pth").write_text("import coverage; coverage.process_startup()\n")
    workspace.env["COVERAGE_PROCESS_START"] = str(folder / "settings")


def _combine_coverage(workspace: Workspace[RunSuite]) -> None:
    """The folder outlives each suite, so the last report covers them all."""
    settings = workspace.env.pop("COVERAGE_PROCESS_START")
    for arguments in (["combine", "--append"], ["xml", "-o", f"{workspace.root}/coverage/coverage.xml"], ["report"]):
        command = [workspace.python, "-m", "coverage", *arguments, f"--rcfile={settings}"]
        subprocess.run(command, cwd=workspace.site, env=workspace.env)
