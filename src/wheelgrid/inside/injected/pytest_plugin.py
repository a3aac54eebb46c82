"""Loaded into the user's pytest. It reports each test as it starts and ends, so a crash loses nothing."""

from __future__ import annotations

import fcntl
import json
import os
import re
import sys
from collections.abc import Generator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

_GUARD = sys.modules["wheelgrid_import_guard"]
_WITNESS = sys.modules["wheelgrid_witness"]
# A pytest that a test starts is that test's business; it may be meant to fail.
_NESTED = "PYTEST_CURRENT_TEST" in os.environ
_report = (lambda event, **details: None) if _NESTED else _WITNESS.report

SETTINGS = json.loads(Path(os.environ["WHEELGRID_PYTEST"]).read_text(encoding="utf-8"))
_DONE, _EXCLUDED = set(SETTINGS["done"]), set(SETTINGS["excluded"])
# Set where pytest is only asked which of these files are test files.
_CANDIDATES = {str(part) for file in SETTINGS["candidates"] for part in (file, *Path(file).parents)}
_MAX_TEXT = 20_000
_OWN_FRAME = re.compile(r"(?m)^(?!\.\./|/)(\S[^:\n]{0,200}\.py):([0-9]+):")


def _take_own_gpus() -> int | None:
    """Before any conftest can start CUDA. A lock, not the worker's number, since a crashed worker is replaced."""
    if _NESTED or "PYTEST_XDIST_WORKER" not in os.environ or not SETTINGS["gpu_groups"]:
        return None
    for number, devices in enumerate(SETTINGS["gpu_groups"]):
        descriptor = os.open(Path(SETTINGS["events"], f"gpus-{number}.lock"), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = devices
            return descriptor
    _report("problem", text="pytest has more workers than leased GPUs.\nTake out -n, and set test.workers instead.")
    raise pytest.UsageError("no GPU is left for this worker")


_GPU_LOCK = _take_own_gpus()
# pytest has put its own finder first by now.
_GUARD.install()
_phases: list[pytest.TestReport] = []


def _id_of(node: pytest.Item | pytest.Collector) -> str:
    """From the checkout's root, wherever pytest found its own."""
    _, separator, rest = node.nodeid.partition("::")
    return os.path.relpath(node.path, SETTINGS["source"]) + separator + rest


def _reported_id(node: pytest.Item | pytest.Collector) -> str:
    """Under a suite's own command, the name that pytest's JUnit report gives, so that each test counts once."""
    if not SETTINGS["junit_ids"]:
        return _id_of(node)
    address, bracket, parameters = node.nodeid.partition("[")
    path, *inner = address.split("::")
    *classes, name = (path.replace("/", ".").removesuffix(".py"), *inner)
    return "::".join(filter(None, (".".join(classes), name + bracket + parameters)))


def _is_named(test_id: str, entry: str) -> bool:
    """An entry names a file (by path or base name), a test in it, or a test by its name alone."""
    path, _, inner = test_id.partition("::")
    wanted_path, _, wanted = entry.partition("::")
    if not entry.endswith(".py") and "/" not in wanted_path and not wanted and entry != Path(path).stem:
        wanted_path, wanted = "*", entry
        inner = inner if inner.startswith(entry) else inner.rpartition("::")[2]
    in_file = any(fnmatchcase(text, wanted_path) for text in (path, Path(path).name, Path(path).stem))
    within = inner == wanted or inner.startswith((f"{wanted}::", f"{wanted}["))
    return in_file and (not wanted or within or ("*" in wanted and fnmatchcase(inner, wanted)))


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # Under a launcher every rank runs the same command, and would write the same file.
    if _WITNESS.RANK and getattr(config.option, "xmlpath", None):
        config.option.xmlpath += f".rank{_WITNESS.RANK}"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    _report("session")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    name = os.path.relpath(collection_path, SETTINGS["source"])
    return True if not _NESTED and (name in _EXCLUDED or (_CANDIDATES and name not in _CANDIDATES)) else None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    if _NESTED or not isinstance(collector, pytest.File):
        return (yield)
    name = _id_of(collector)
    if _CANDIDATES:
        _report("test-file", path=name)
    # Importing a listed file may be the very thing that crashes.
    if _CANDIDATES or name in _DONE or name in SETTINGS["skipped_files"]:
        collector.collect = list  # type: ignore[method-assign]
        return (yield)
    _report("start", id=(name := _reported_id(collector)))
    report = yield
    if report.passed:
        _report("collected-file", id=name)
    else:
        _finish(name, report.outcome, report, 0.0, {})
    return report


def pytest_itemcollected(item: pytest.Item) -> None:
    if entries := [entry for entry in SETTINGS["skipped_tests"] if _is_named(_id_of(item), entry)]:
        _report("skip-list", entries=entries)
        item.add_marker(pytest.mark.skip(reason="in the skip list"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if _NESTED:
        return
    only = SETTINGS["only"]
    items[:] = [i for i in items if _id_of(i) not in _DONE and (not only or any(_is_named(_id_of(i), e) for e in only))]


def pytest_collection_finish(session: pytest.Session) -> None:
    _report("collected", ids=[_reported_id(item) for item in session.items])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    _report("start", id=_reported_id(item))
    _phases.clear()
    result = yield
    worst = next((phase for outcome in ("failed", "skipped") for phase in _phases if phase.outcome == outcome), None)
    seconds = sum(phase.duration for phase in _phases)
    # Under --setup-only and the like, nothing fails and nothing runs.
    outcome = worst.outcome if worst else "passed" if any(phase.when == "call" for phase in _phases) else "skipped"
    # pytest-rerunfailures and pytest-retry give a try that they repeat one of these outcomes.
    flaky = not worst and any(str(phase.outcome) in ("rerun", "retried") for phase in _phases)
    _WITNESS.note_gpu_use()
    _finish(_reported_id(item), outcome, worst, seconds, dict(item.user_properties), flaky)
    return result


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _phases.append(report)


def _finish(
    test_id: str, outcome: str, report: Any, seconds: float, properties: dict[str, Any], flaky: bool = False
) -> None:
    explanation = report.longrepr if report else None
    crash = getattr(explanation, "reprcrash", None)
    text = str(explanation[2] if isinstance(explanation, tuple) else explanation or "")
    marked = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    message = crash.message if crash else marked[-1] if marked else text
    # The crash's own line may be deep in unittest or the framework.
    own_frames = [f"{path}:{line}" for path, line in _OWN_FRAME.findall(text) if Path(path).is_file()]
    _report(
        "result",
        id=test_id,
        outcome=outcome,
        flaky=flaky,
        seconds=seconds,
        message=_gist(message),
        where=own_frames[-1] if own_frames else f"{crash.path}:{crash.lineno}" if crash else "",
        text=text[-_MAX_TEXT:],
        properties=properties,
    )


def _gist(message: str) -> str:
    """The first line. NumPy's assertions leave that empty after the exception's name, and go on below."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    return " ".join(lines[: 3 if lines and lines[0].endswith(":") else 1])[:500]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished() -> None:
    _report("collected")


def pytest_sessionfinish() -> None:
    for name, file in list(_GUARD.strays().items())[:1]:
        _report(
            "problem",
            text=f"The tests imported {name} from the checkout ({file}), not from the wheel.\n"
            "Take out the code that loads it by path.",
        )
