"""Running one suite against the installed wheel."""

from __future__ import annotations

import queue
import resource
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .preflight import check_driver, check_imports
from .pytest_run import Attempt, attempt
from .workspace import Result, Workspace, say, shell_arguments

_NO_TESTS_COLLECTED = 5


def run_suite(workspace: Workspace) -> Result:
    job = workspace.job
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _install_helpers(workspace)
    workspace.env["CUDA_VISIBLE_DEVICES"] = ",".join(job["gpu_groups"])
    if job["shell"]:
        plain = shlex.join(["pytest", *_pytest_options(workspace), *(job["only"] or job["paths"])])
        workspace.env.update(
            WHEELGRID_JUNIT=f"{workspace.root}/tmp/junit.xml", WHEELGRID_FILE=" ".join(job["paths"][:1])
        )
        workspace.open_shell([*job["before"], job["command"] or plain])
    check_driver(workspace)
    workspace.run_before_commands()
    check_imports(workspace)
    if job["coverage"]:
        _start_coverage(workspace)
    batches = _run_batches(workspace)
    if job["coverage"]:
        _combine_coverage(workspace)
    workspace.check_framework("the tests")
    return {
        "outcomes": [outcome for batch in batches for outcome in batch.outcomes.values()],
        "problems": [problem for batch in batches for problem in batch.problems],
        "skip_entries_used": sorted({entry for batch in batches for entry in batch.skip_entries_used}),
        "empty_paths": [path for path in job["paths"] if not any(_touches(batch, path) for batch in batches)],
        "unexplained_exit": next((batch.exit_code for batch in batches if _exit_is_unexplained(batch)), 0),
    }


def _touches(batch: Attempt, path: str) -> bool:
    return any(test_id.startswith(path) for test_id in batch.outcomes)


def _exit_is_unexplained(batch: Attempt) -> bool:
    failed = any(outcome["outcome"] == "failed" or outcome.get("flaky") for outcome in batch.outcomes.values())
    return batch.exit_code not in (0, _NO_TESTS_COLLECTED) and not failed


def _install_helpers(workspace: Workspace) -> None:
    here = Path(__file__).parent
    shutil.copy(here / "pytest_plugin.py", workspace.site / "wheelgrid_pytest.py")
    shutil.copy(here / "import_guard.py", workspace.site / "wheelgrid_import_guard.py")
    (workspace.site / "wheelgrid.pth").write_text("import wheelgrid_import_guard as guard; guard.install()\n")
    workspace.env.update(WHEELGRID_MODULES=",".join(workspace.job["modules"]), WHEELGRID_SOURCE=str(workspace.source))


def _run_batches(workspace: Workspace) -> list[Attempt]:
    job = workspace.job
    groups = job["gpu_groups"]
    if job["isolate"] != "file":
        return [_run_batch(workspace, job["paths"], groups)]
    free: queue.Queue[list[str]] = queue.Queue()
    for devices in [[group] for group in groups] or [[]] * job["workers"]:
        free.put(devices)

    def run_file(path: str) -> Attempt:
        devices = free.get()
        try:
            return _run_batch(workspace, [path], devices)
        finally:
            free.put(devices)

    with ThreadPoolExecutor(free.qsize()) as pool:
        return list(pool.map(run_file, job["paths"]))


def _pytest_options(workspace: Workspace) -> list[str]:
    job = workspace.job
    return [*(["-m", job["markers"]] if job["markers"] else []), *job["args"]]


def _run_batch(workspace: Workspace, paths: list[str], groups: list[str]) -> Attempt:
    """Runs until every test has an outcome: again after a crash, and again for each retry."""
    job = workspace.job
    devices = ",".join(groups)
    env = {**workspace.env, "CUDA_VISIBLE_DEVICES": devices, "WHEELGRID_GPUS": devices}
    if job["command"]:
        arguments = shell_arguments(job["command"])
        env.update(PYTEST_PLUGINS="wheelgrid_pytest", WHEELGRID_FILE=paths[0] if paths else "")
    else:
        workers = 1 if job["isolate"] == "file" else len(groups) or job["workers"]
        arguments = [
            *(
                f"{workspace.root}/env/bin/pytest",
                "-p",
                "wheelgrid_pytest",
                "--continue-on-collection-errors",
            ),
            *(["-n", str(workers)] if workers > 1 else []),
            *_pytest_options(workspace),
            *paths,
        ]
    say(f"+ {job['command'] or shlex.join(['pytest', *arguments[1:]])}")
    settings = {key: job[key] for key in ("skipped_files", "skipped_tests", "only")}
    total = Attempt()

    def run_except(done: list[str]) -> Attempt:
        latest = attempt(workspace, arguments, env, {**settings, "gpu_groups": groups, "done": done})
        total.collected |= latest.collected
        total.skip_entries_used |= latest.skip_entries_used
        total.problems += latest.problems
        total.exit_code = latest.exit_code
        return latest

    while True:
        known = len(total.outcomes)
        latest = run_except(list(total.outcomes))
        total.outcomes.update(latest.outcomes)
        unfinished = not total.collected or total.collected - total.outcomes.keys()
        if not (latest.died and unfinished and len(total.outcomes) > known) or job["command"]:
            break
    for _ in range(job["retries"]):
        failed = {test_id for test_id, outcome in total.outcomes.items() if outcome["outcome"] == "failed"}
        if failed:
            for test_id, outcome in run_except(list(total.outcomes.keys() - failed)).outcomes.items():
                if test_id in failed and outcome["outcome"] == "passed":
                    total.outcomes[test_id] = {**total.outcomes[test_id], "outcome": "passed", "flaky": True}
                total.outcomes.setdefault(test_id, outcome)
    if never_ran := sorted(total.collected - total.outcomes.keys()):
        total.problems.append(f"pytest stopped early: {len(never_ran)} tests never ran, such as {never_ran[0]}.")
    if job["command"] and not total.outcomes and not total.exit_code and job["isolate"] == "file":
        total.problems.append(f"The command reported no test for {paths[0]}.\nCheck that it writes {{junit}}.")
    return total


def _start_coverage(workspace: Workspace) -> None:
    folder = workspace.root / "coverage"
    folder.mkdir(exist_ok=True)
    packages = ",".join(workspace.job["modules"])
    (folder / "settings").write_text(f"[run]\nparallel = true\ndata_file = {folder}/data\nsource_pkgs = {packages}\n")
    (workspace.site / "wheelgrid_coverage.pth").write_text("import coverage; coverage.process_startup()\n")
    workspace.env["COVERAGE_PROCESS_START"] = str(folder / "settings")


def _combine_coverage(workspace: Workspace) -> None:
    """The folder outlives each suite, so the last report covers them all."""
    settings = workspace.env.pop("COVERAGE_PROCESS_START")
    for arguments in (
        ["combine", "--append"],
        ["xml", "-o", f"{workspace.root}/coverage/coverage.xml"],
        ["report"],
    ):
        command = [workspace.python, "-m", "coverage", *arguments, f"--rcfile={settings}"]
        subprocess.run(command, cwd=workspace.site, env=workspace.env)
