"""Judging a test that is a script: by its exit code, and by what unittest or pytest counted in its processes."""

from __future__ import annotations

import ast
import re
import threading
from contextlib import suppress
from pathlib import Path

from .attempt import NO_TESTS_COLLECTED, Attempt
from .junit import Outcome

# How Paddle's launcher and torchrun name the first rank that failed.
_FAILED_RANK = re.compile(r"Container rank ([0-9]+) status failed|Root Cause[\s\S]*?rank +: ([0-9]+)")
_RUNNERS = {"main", "run", "run_tests", "globals", "locals", "vars"}
# Python 3.11's `ast` fails in two threads at once.
_PARSING = threading.Lock()


def judge_script(name: str, path: Path, ran: Attempt, timeout: int) -> Outcome:
    """The one outcome of the file, whatever the number of its tests and ranks."""
    tests = [*ran.outcomes.values()]
    tests += [{**e, "outcome": e["event"].partition("-")[2]} for e in ran.events if e["event"].startswith("unittest-")]
    failures = [test for test in tests if test["outcome"] == "failed"]
    started = {event["pid"]: event for event in ran.of_kind("script-started")}
    failures += [event for event in ran.of_kind("exception") if ran.exit_code or event["pid"] in started]
    counted = bool(tests or ran.of_kind("session"))
    passed = any(test["outcome"] == "passed" for test in tests)
    # Why no test passed is told further down.
    explained = (NO_TESTS_COLLECTED,) if counted and not passed else ()

    if failures:
        # The other ranks often fail only because the first one is gone.
        first = min(failures, key=lambda failure: failure["time"])
        details = {key: first.get(key) or "" for key in ("where", "message")}
        return _failed(name, ran, first["rank"], **details)
    if ran.timed_out:
        return _failed(name, ran, None, message=f"the process hung for more than {timeout} s")
    if ran.exit_code and ran.exit_code not in explained:
        named = _FAILED_RANK.search(ran.tails[None])
        return _failed(name, ran, named and (named[1] or named[2]), exit_code=ran.exit_code)
    ended = {event["pid"]: event["status"] for event in ran.of_kind("script-ended")}
    for pid, start in started.items():
        if pid not in ended:
            return _failed(name, ran, start["rank"], message="it was cut short, or the command did not wait for it")
        if ended[pid] and ended[pid] not in explained:
            return _failed(name, ran, start["rank"], message=f"it called sys.exit({ended[pid]!r})")
        if start["optimized"]:
            return _failed(name, ran, None, message="Python ignores assert under -O or PYTHONOPTIMIZE")
    if skips := [test for test in tests if test["outcome"] == "skipped" and not passed]:
        return {"id": name, "outcome": "skipped", "message": skips[0]["message"]}
    if counted and not passed:
        return _failed(name, ran, None, message="unittest or pytest counted no test in it")
    if not counted and _never_calls_its_tests(path):
        return _failed(name, ran, None, message="it defines tests, but runs none of them as a script")
    return {"id": name, "outcome": "passed"}


def _failed(name: str, ran: Attempt, rank: str | None, **details: object) -> Outcome:
    return {"id": name, "outcome": "failed", "rank": rank, "text": ran.tails.get(rank, ran.tails[None]), **details}


def _never_calls_its_tests(path: Path) -> bool:
    with _PARSING, suppress(SyntaxError, ValueError, OSError, RecursionError):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        functions = (node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)))
        tests = {function.name for function in functions if function.name.startswith("test")}
        named = {node.id for node in nodes if isinstance(node, ast.Name)}
        named |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        has_main = "__name__" in named and named & _RUNNERS
        return bool(tests) and not tests & named and not has_main
    return False
