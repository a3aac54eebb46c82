"""Running some test files until every test has an outcome: again after a crash, and again for each retry."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field

from .pytest_run import Attempt, Outcome, attempt
from .test_tasks import RunSuite
from .workspace import Workspace, say, shell_arguments

_NO_TESTS_COLLECTED = 5


@dataclass
class Batch:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    collected: set[str] = field(default_factory=set)
    skip_entries_used: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    # The last attempt's exit code, if it is bad and no test accounts for that.
    unexplained_exit: int = 0

    @property
    def failed(self) -> set[str]:
        return {test_id for test_id, outcome in self.outcomes.items() if outcome["outcome"] == "failed"}

    def take(self, latest: Attempt) -> None:
        self.collected |= latest.collected
        self.skip_entries_used |= latest.skip_entries_used
        self.problems += latest.problems
        kinds = {outcome["outcome"] for outcome in latest.outcomes.values()}
        explained = "failed" in kinds or (latest.exit_code == _NO_TESTS_COLLECTED and "passed" not in kinds)
        self.unexplained_exit = 0 if explained else latest.exit_code
        for test_id, outcome in latest.outcomes.items():
            earlier = self.outcomes.setdefault(test_id, outcome)
            # In either order: a suite's own command may run the tests that passed again too.
            if {earlier["outcome"], outcome["outcome"]} == {"passed", "failed"}:
                failure = earlier if earlier["outcome"] == "failed" else outcome
                self.outcomes[test_id] = {**failure, "outcome": "passed", "flaky": True}


def pytest_options(workspace: Workspace[RunSuite]) -> list[str]:
    task = workspace.task
    return [*(["-m", task.markers] if task.markers else []), *task.args]


def run_batch(workspace: Workspace[RunSuite], paths: list[str], groups: list[str]) -> Batch:
    """`groups` holds each worker's GPUs."""
    task, batch = workspace.task, Batch()
    arguments, env = _command(workspace, paths, groups)
    say(f"+ {task.command or shlex.join(['pytest', *arguments[1:]])}")
    settings = {"gpu_groups": groups, **{key: getattr(task, key) for key in ("skipped_files", "skipped_tests", "only")}}

    def run_except(done: set[str]) -> Attempt:
        latest = attempt(workspace, arguments, env, {**settings, "done": list(done)})
        batch.take(latest)
        return latest

    while True:
        known = set(batch.outcomes)
        latest = run_except(known)
        unfinished = not batch.collected or batch.collected - batch.outcomes.keys()
        if task.command or not (latest.died and unfinished and len(batch.outcomes) > len(known)):
            break
    for _ in range(task.retries):
        if batch.failed:
            run_except(batch.outcomes.keys() - batch.failed)
    if never_ran := sorted(batch.collected - batch.outcomes.keys()):
        batch.problems.append(f"pytest stopped early: {len(never_ran)} tests never ran, such as {never_ran[0]}.")
    if task.command and task.isolate == "file" and not batch.outcomes and not latest.exit_code:
        batch.problems.append(f"The command reported no test for {paths[0]}.\nCheck that it writes {{junit}}.")
    return batch


def _command(workspace: Workspace[RunSuite], paths: list[str], groups: list[str]) -> tuple[list[str], dict[str, str]]:
    task, devices = workspace.task, ",".join(groups)
    env = {**workspace.env, "CUDA_VISIBLE_DEVICES": devices, "WHEELGRID_GPUS": devices}
    workers = 1 if task.isolate == "file" else len(groups) or task.workers
    if groups:
        # So that `-n auto` in the project's own settings starts a worker for each lease.
        env["PYTEST_XDIST_AUTO_NUM_WORKERS"] = str(workers)
    if task.command:
        env.update(PYTEST_PLUGINS="wheelgrid_pytest", WHEELGRID_FILE=paths[0] if paths else "")
        return shell_arguments(task.command), env
    pytest = [f"{workspace.root}/env/bin/pytest", "-p", "wheelgrid_pytest", "--continue-on-collection-errors"]
    return [*pytest, *(["-n", str(workers)] if workers > 1 else []), *pytest_options(workspace), *paths], env
