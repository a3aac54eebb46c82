"""One run of pytest, or of a suite's own command: what its processes report, and a watch for hangs."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..injected.witness import GPU_USED
from ..processes import end_descendants, living_descendants, send
from ..workspace import Workspace, say
from .junit import JunitFiles, Outcome
from .tasks import RunSuite

Event = dict[str, Any]
NO_TESTS_COLLECTED = 5
_WORST_FIRST = ("failed", "passed", "skipped")
_TAIL_BYTES = 20_000
_log_lock = threading.Lock()


@dataclass
class Attempt:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    collected: set[str] = field(default_factory=set)
    skip_entries_used: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    # All but those of single pytest tests.
    events: list[Event] = field(default_factory=list)
    # The start event of the test or file that each process is busy with.
    running: dict[int, Event] = field(default_factory=dict)
    # pytest processes that have not yet said what they collected.
    silent: set[int] = field(default_factory=set)
    timed_out: set[int] = field(default_factory=set)
    died: bool = False
    used_gpu: bool = False
    exit_code: int = 0
    # The end of the command's output under None, and of each rank's own log.
    tails: dict[str | None, str] = field(default_factory=dict)

    def take(self, event: Event) -> None:
        kind, pid = event["event"], event["pid"]
        if kind == "start":
            self.running[pid] = event
        elif kind in ("result", "collected-file"):
            self.running.pop(pid, None)
        else:
            self.events.append(event)
        if kind == "result":
            self.add(event)
        elif kind == "session":
            self.silent.add(pid)
        elif kind == "collected":
            self.silent.discard(pid)
        elif kind == "problem":
            self.problems.append(event["text"])
        self.collected.update(event.get("ids", ()))
        self.skip_entries_used.update(event.get("entries", ()))

    def add(self, outcome: Outcome) -> None:
        """Several ranks, or several runs, may report one test; a failure in any of them counts."""
        known = self.outcomes.setdefault(outcome["id"], outcome)
        self.outcomes[outcome["id"]] = min(known, outcome, key=lambda o: _WORST_FIRST.index(o["outcome"]))

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds]


def attempt(
    workspace: Workspace[RunSuite], arguments: Sequence[str], env: Mapping[str, str], **settings: Sequence[str]
) -> Attempt:
    """Runs the command once. `settings` go to the pytest plugin."""
    task, result = workspace.task, Attempt()
    folder = Path(tempfile.mkdtemp(dir=workspace.root / "tmp"))
    for_plugin = {
        **dict.fromkeys(("done", "gpu_groups", "candidates"), ()),
        **{key: getattr(task, key) for key in ("excluded", "skipped_files", "skipped_tests", "only")},
        "events": str(folder),
        "source": str(workspace.source),
        "junit_ids": bool(task.command),
        **settings,
    }
    (folder / "settings.json").write_text(json.dumps(for_plugin), encoding="utf-8")
    env = {**env, "WHEELGRID_PYTEST": f"{folder}/settings.json", "WHEELGRID_JUNIT": f"{folder}/junit.xml"}
    junit = JunitFiles(folder)
    with (folder / "output").open("wb") as output:
        # Processes side by side would interleave their lines.
        kept = output if task.isolate else None
        process = subprocess.Popen(
            arguments, cwd=workspace.source, env=env, stdin=subprocess.DEVNULL, stdout=kept, stderr=kept
        )
        _watch(process, folder, result, junit, task.timeout, bool(env["WHEELGRID_GPUS"]))
    if task.command:
        _take_junit(junit, result)
    _account_for_processes(result, task, folder, env.get("WHEELGRID_FILE", ""))
    with _log_lock:
        result.tails[None] = _show(folder / "output")
        # A later file's launcher may overwrite these.
        for log in _rank_logs(result, folder) if result.exit_code or _has_failure(result) else ():
            say(f"---- Rank {log['rank']}, from {log['path']}")
            result.tails[log["rank"]] = _show(Path(log["path"]), log["start"])
    (folder / "output").unlink()
    return result


def _take_junit(junit: JunitFiles, result: Attempt) -> None:
    """Adds to what pytest's own events have told, which a later run of it cannot overwrite."""
    outcomes, problems = junit.read(final=True)
    if not junit.found:
        # Only for a script do pytest's events stand alone; any other command has promised a report.
        result.events.append({"event": "no-junit"})
    for outcome in outcomes:
        result.add(outcome)
    result.problems += problems


def _has_failure(result: Attempt) -> bool:
    return bool(result.of_kind("unittest-failed")) or any(o["outcome"] == "failed" for o in result.outcomes.values())


def _account_for_processes(result: Attempt, task: RunSuite, folder: Path, file: str) -> None:
    # A launcher ends the other ranks when one fails, and that is no failure of theirs.
    ended_by_launcher = task.command and _has_failure(result)
    for pid, start in result.running.items():
        if ended_by_launcher and start["rank"] and pid not in result.timed_out:
            continue
        signalled = f" by {signal.Signals(-result.exit_code).name}" if result.exit_code < 0 else ""
        how = f"hung for more than {task.timeout} s" if pid in result.timed_out else f"crashed{signalled}"
        result.add({**start, "outcome": "failed", "message": f"the process {how}"})
        result.died = True
    if result.timed_out and not result.died:
        result.problems.append(f"The tests hung for more than {task.timeout} s, outside any test.\nSee the log.")
    # Once a script has started, it accounts for itself, and what it leaves behind is its own business.
    unstarted = [file, "WHEELGRID_FILE"] if task.runs_scripts and not result.of_kind("script-started") else []
    if task.command and (stray := _test_left_running(folder, [f"{folder}/junit", *unstarted])):
        result.problems.append(f"The command ended while `{stray}` was still running.\nHave it `wait` for its tests.")


def _test_left_running(folder: Path, signs: Sequence[str]) -> str | None:
    for pid in living_descendants(os.getpid()):
        with suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            is_test = any(Path(word).name in ("pytest", "unittest") or any(s in word for s in signs) for word in words)
            if is_test and bytes(folder) in Path(f"/proc/{pid}/environ").read_bytes():
                return " ".join(words).strip()[:200]
    return None


def _rank_logs(result: Attempt, folder: Path) -> list[Event]:
    first = {log["path"]: log for log in reversed(result.of_kind("log")) if log["path"] != f"{folder}/output"}
    return sorted(first.values(), key=lambda log: (len(log["rank"]), log["rank"]))


def _show(path: Path, start: int = 0) -> str:
    """Copies a file to the log, in bounded memory, and returns its end."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        shutil.copyfileobj(file, sys.stdout.buffer)
        say("")
        file.seek(max(start, file.tell() - _TAIL_BYTES))
        return file.read(_TAIL_BYTES).decode(errors="replace")
    return ""


def _watch(
    process: subprocess.Popen[bytes], folder: Path, result: Attempt, junit: JunitFiles, timeout: float, gpus: bool
) -> None:
    offsets: dict[Path, int] = {}
    last_sign = time.time()
    while True:
        try:
            result.exit_code, ended = process.wait(0.1), True
        except subprocess.TimeoutExpired:
            ended = False
        for event in _new_events(folder, offsets):
            result.take(event)
            last_sign = time.time()
        junit.read()
        if gpus and not result.used_gpu:
            result.used_gpu = (folder / GPU_USED).exists() or _native_program_uses_cuda(process.pid)
        if ended:
            return
        late = [pid for pid, start in result.running.items() if time.time() - start["time"] > timeout]
        silent = [process.pid] if time.time() - last_sign > timeout else []
        for pid in [pid for pid in late if pid not in result.timed_out] or silent:
            result.timed_out.add(pid)
            _end(pid)
            last_sign = time.time()


def _new_events(folder: Path, offsets: dict[Path, int]) -> list[Event]:
    events = []
    for path in folder.glob("*.jsonl"):
        with path.open("rb") as file:
            file.seek(offsets.get(path, 0))
            for line in (line for line in file if line.endswith(b"\n")):
                offsets[path] = offsets.get(path, 0) + len(line)
                events.append(json.loads(line))
    return sorted(events, key=lambda event: event["time"])


def _native_program_uses_cuda(ancestor: int) -> bool:
    """A program that is not Python cannot be asked, so loading the driver's library is taken for using it."""
    for pid in (ancestor, *living_descendants(ancestor)):
        with suppress(OSError):
            is_python = Path(f"/proc/{pid}/exe").samefile(sys.executable)
            if not is_python and b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes():
                return True
    return False


def _end(pid: int) -> None:
    end_descendants(pid)
    send(pid, signal.SIGABRT)  # pytest answers with each thread's stack
    time.sleep(0.3)
    send(pid, signal.SIGKILL)
