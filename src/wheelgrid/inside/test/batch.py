"""Running some test files until every test has an outcome: again after a crash, and again for each retry."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..workspace import Workspace, say, shell_arguments
from .attempt import NO_TESTS_COLLECTED, Attempt, attempt
from .events import Event
from .injection import PLUGIN
from .junit import KEEP_EACH_REPORT, Outcome
from .scripts import doubts_about, judge_script
from .tasks import RunSuite


@dataclass
class Batch:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    collected: set[str] = field(default_factory=set)
    skip_entries_used: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The last attempt's exit code, if it is bad and no test accounts for that.
    unexplained_exit: int = 0
    # The wheel's extension modules that loaded, and those that did not, each with its error.
    loaded: set[str] = field(default_factory=set)
    unloadable: dict[str, str] = field(default_factory=dict)
    # The package's modules that did not come from the wheel.
    strays: list[Event] = field(default_factory=list)

    @property
    def failed(self) -> set[str]:
        return {test_id for test_id, outcome in self.outcomes.items() if outcome["outcome"] == "failed"}

    def take(self, latest: Attempt) -> None:
        self.collected |= latest.collected
        self.skip_entries_used |= latest.skip_entries_used
        self.problems += latest.problems
        self.warnings += latest.warnings
        self.strays += latest.of_kind("stray")
        self.loaded.update(event["file"] for event in latest.of_kind("loaded"))
        self.unloadable.update((event["file"], event["message"]) for event in latest.of_kind("unloadable"))
        kinds = {outcome["outcome"] for outcome in latest.outcomes.values()}
        explained = "failed" in kinds or (latest.exit_code == NO_TESTS_COLLECTED and "passed" not in kinds)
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


def run_batch(workspace: Workspace[RunSuite], paths: Sequence[str], groups: Sequence[str]) -> Batch:
    """Runs the paths' tests. `groups` holds each worker's GPUs."""
    task, batch = workspace.task, Batch()
    arguments, env = _command(workspace, paths, groups)
    shown = task.command or shlex.join(["pytest", *arguments[1:]])
    say(f"+ {shown}  # {paths[0]}" if task.command and task.isolate else f"+ {shown}")

    def run_except(done: set[str]) -> Attempt:
        latest = attempt(workspace, arguments, env, gpu_groups=groups, done=[] if task.command else list(done))
        if task.runs_scripts:
            outcome = judge_script(paths[0], workspace.source / paths[0], latest, task.timeout)
            # A test that never ran is part of the file's one outcome.
            if latest.collected - latest.outcomes.keys() and outcome["outcome"] != "failed":
                outcome = {**outcome, "outcome": "failed", "message": "pytest stopped before it had run every test"}
            if outcome["outcome"] == "passed":
                latest.warnings += doubts_about(paths[0], workspace.source / paths[0], latest)
            latest = replace(latest, outcomes={paths[0]: outcome}, collected=set())
        elif latest.of_kind("no-junit"):
            latest.outcomes = {name: o for name, o in latest.outcomes.items() if o["outcome"] == "failed"}
            latest.collected = set()
        has_collected = not latest.silent and (task.command or latest.of_kind("collected"))
        if not has_collected and not latest.exit_code and not latest.died:
            what = paths[0] if task.isolate else "the tests"
            latest.problems.append(f"pytest ended before it had collected {what}.\nLook for an exit in a conftest.py.")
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
    if task.command and task.isolate and not batch.outcomes and not latest.exit_code:
        batch.problems.append(f"The command reported no test for {paths[0]}.\nCheck that it writes {{junit}}.")
    return batch


def pytest_command(workspace: Workspace[RunSuite]) -> list[str]:
    """pytest with wheelgrid's plugin and the suite's options."""
    own = ["-p", PLUGIN, "--continue-on-collection-errors"]
    return [f"{workspace.root}/env/bin/pytest", *own, *pytest_options(workspace)]


def variables(workspace: Workspace[RunSuite], groups: Sequence[str]) -> dict[str, str]:
    """The environment of a process that may use these GPUs."""
    devices = ",".join(groups)
    env = {**workspace.env, "CUDA_VISIBLE_DEVICES": devices, "WHEELGRID_GPUS": devices}
    # Paddle's launcher takes the empty list for one GPU. With no device to hide, it need not be there.
    if workspace.task.command and not devices and not Path("/dev/nvidiactl").exists():
        del env["CUDA_VISIBLE_DEVICES"]
    return env


def _command(
    workspace: Workspace[RunSuite], paths: Sequence[str], groups: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    task, env = workspace.task, variables(workspace, groups)
    workers = 1 if task.isolate else len(groups) or task.workers
    if groups:
        # So that `-n auto` in the project's own settings starts a worker for each lease.
        env["PYTEST_XDIST_AUTO_NUM_WORKERS"] = str(workers)
    if not task.command:
        return [*pytest_command(workspace), *(["-n", str(workers)] if workers > 1 else []), *paths], env
    env["PYTEST_PLUGINS"] = ",".join(filter(None, (env.get("PYTEST_PLUGINS"), PLUGIN)))
    env["WHEELGRID_FILE"] = paths[0] if paths else ""
    if task.runs_scripts:
        return shell_arguments(task.command), {**env, "WHEELGRID_SCRIPT": "1"}
    if shutil.which("bash"):
        return shell_arguments(KEEP_EACH_REPORT + task.command), env
    return shell_arguments(task.command), env
