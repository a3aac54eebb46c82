"""One run of pytest, or of a suite's own command, watched for hangs."""

from __future__ import annotations

import json
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from .processes import end_descendants, send
from .test_tasks import RunSuite
from .workspace import Workspace, say

Outcome = dict[str, Any]
_log_lock = threading.Lock()


@dataclass
class Attempt:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    collected: set[str] = field(default_factory=set)
    skip_entries_used: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    # The start event of the test or file that each process is busy with.
    running: dict[int, dict[str, Any]] = field(default_factory=dict)
    timed_out: set[int] = field(default_factory=set)
    died: bool = False
    exit_code: int = 0

    def take(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "start":
            self.running[event["pid"]] = event
        elif kind in ("result", "collected-file"):
            self.running.pop(event["pid"], None)
        if kind == "result":
            self.add(event)
        self.collected.update(event.get("ids", ()))
        self.skip_entries_used.update(event.get("entries", ()))
        if kind == "problem":
            self.problems.append(event["text"])

    def add(self, outcome: Outcome) -> None:
        """Several ranks may report one test; a failure on any of them counts."""
        if self.outcomes.get(outcome["id"], {}).get("outcome") != "failed":
            self.outcomes[outcome["id"]] = outcome


def attempt(
    workspace: Workspace[RunSuite], arguments: list[str], env: dict[str, str], settings: dict[str, Any]
) -> Attempt:
    task, result = workspace.task, Attempt()
    folder = Path(tempfile.mkdtemp(dir=workspace.root / "tmp"))
    settings = {**settings, "events": str(folder), "source": str(workspace.source)}
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    env = {**env, "WHEELGRID_PYTEST": f"{folder}/settings.json", "WHEELGRID_JUNIT": f"{folder}/junit.xml"}
    with (folder / "output").open("w+b") as output:
        # Processes side by side would interleave their lines.
        kept = output if task.isolate == "file" else None
        process = subprocess.Popen(
            arguments, cwd=workspace.source, env=env, stdin=subprocess.DEVNULL, stdout=kept, stderr=kept
        )
        _watch(process, folder, result, task.timeout)
        output.seek(0)
        with _log_lock:
            say(output.read().decode(errors="replace"))
    if task.command:
        # The command's own report is what counts; the events only name a test that it lost.
        result.outcomes.clear()
        result.collected.clear()
        _read_junit(folder, result)
    for pid, start in result.running.items():
        signalled = f" by {signal.Signals(-result.exit_code).name}" if result.exit_code < 0 else ""
        how = f"hung for more than {task.timeout} s" if pid in result.timed_out else f"crashed{signalled}"
        result.add({"id": start["id"], "outcome": "failed", "message": f"the process {how}", "died": True})
        result.died = True
    if result.timed_out and not result.died:
        result.problems.append(f"The tests hung for more than {task.timeout} s, outside any test.\nSee the log.")
    return result


def _watch(process: subprocess.Popen[bytes], folder: Path, result: Attempt, timeout: float) -> None:
    offsets: dict[Path, int] = {}
    last_sign = time.time()
    while True:
        try:
            result.exit_code, ended = process.wait(0.1), True
        except subprocess.TimeoutExpired:
            ended = False
        for path in folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(offsets.get(path, 0))
                for line in (line for line in file if line.endswith(b"\n")):
                    offsets[path] = offsets.get(path, 0) + len(line)
                    result.take(json.loads(line))
                    last_sign = time.time()
        if ended:
            return
        late = [pid for pid, start in result.running.items() if time.time() - start["time"] > timeout]
        silent = [process.pid] if time.time() - last_sign > timeout else []
        for pid in [pid for pid in late if pid not in result.timed_out] or silent:
            result.timed_out.add(pid)
            _end(pid)
            last_sign = time.time()


def _end(pid: int) -> None:
    end_descendants(pid)
    send(pid, signal.SIGABRT)  # pytest answers with each thread's stack
    time.sleep(0.3)
    send(pid, signal.SIGKILL)


def _read_junit(folder: Path, result: Attempt) -> None:
    for path in sorted(folder.glob("junit.xml*")):
        try:
            cases = list(ElementTree.parse(path).iter("testcase"))
        except ElementTree.ParseError as error:
            result.problems.append(f"The command's JUnit file is not XML: {error}.")
            continue
        for case in cases:
            failure = next((child for child in case if child.tag in ("failure", "error")), None)
            note = failure if failure is not None else case.find("skipped")
            result.add(
                {
                    "id": "::".join(filter(None, (case.get("classname"), case.get("name")))),
                    "outcome": "passed" if note is None else "failed" if note is failure else "skipped",
                    "seconds": case.get("time"),
                    "message": "" if note is None else note.get("message", "").partition("\n")[0],
                    "text": "" if note is None else note.text or "",
                    "properties": {p.get("name"): p.get("value") for p in case.iter("property")},
                }
            )
