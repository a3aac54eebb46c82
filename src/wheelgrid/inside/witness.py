"""Installed in a test environment: each Python process of a suite reports there what an exit code would not show."""

# This runs at every start of Python, so it imports little, and late.
# ruff: noqa: PTH118, PTH120, PTH123, PTH113, PTH115, PTH202

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

FOLDER = os.path.dirname(os.environ.get("WHEELGRID_PYTEST", ""))
RANK = os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK")
GPU_USED = "gpu-used"
_PROBE = "cuDevicePrimaryCtxGetState"


def install() -> None:
    """Starts reporting, if this process belongs to a suite."""
    if not FOLDER:
        return
    if os.environ.get("WHEELGRID_GPUS"):
        _watch_gpu_use()
    # A launcher gives each rank a log file of its own.
    if RANK and os.path.isfile("/proc/self/fd/1"):
        report("log", path=os.readlink("/proc/self/fd/1"), start=os.path.getsize("/proc/self/fd/1"))
    if os.environ.get("WHEELGRID_SCRIPT"):
        _watch_exceptions()
        _watch_unittest()


def report(event: str, **details: Any) -> None:
    """Appends an event to this process's file, which the job reads as it grows."""
    import json

    line = json.dumps({"event": event, "time": time.time(), "pid": os.getpid(), "rank": RANK, **details}, default=str)
    with open(os.path.join(FOLDER, f"{os.getpid()}.jsonl"), "a", encoding="utf-8") as file:
        file.write(line + "\n")


def note_gpu_use() -> None:
    """Leaves a mark if this process has a CUDA context. It neither loads nor starts the driver."""
    if not os.environ.get("WHEELGRID_GPUS") or os.path.isfile(mark := os.path.join(FOLDER, GPU_USED)):
        return
    try:
        from ctypes import CDLL, byref, c_int, c_void_p

        driver = CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        count, flags, active, current = c_int(), c_int(), c_int(), c_void_p()
        driver.cuDeviceGetCount(byref(count))
        states = (not getattr(driver, _PROBE)(n, byref(flags), byref(active)) and active for n in range(count.value))
        if any(states) or (not driver.cuCtxGetCurrent(byref(current)) and current):
            open(mark, "w").close()
    except (ImportError, OSError, AttributeError):
        return


def _watch_gpu_use() -> None:
    real_exit = os._exit

    def exit_at_once(status: int) -> NoReturn:
        note_gpu_use()
        real_exit(status)

    atexit.register(note_gpu_use)
    # A forked worker ends this way.
    os._exit = exit_at_once


def _report_error(event: str, error: Any, test: str = "") -> None:
    import traceback

    kind, value, trace = error
    source = f"{os.environ['WHEELGRID_SOURCE']}/"
    frames = [frame for frame in traceback.extract_tb(trace) if os.path.abspath(frame.filename).startswith(source)]  # noqa: PTH100
    lines = [line.strip() for line in f"{kind.__name__}: {value}".splitlines() if line.strip()]
    message = " ".join(lines[: 3 if lines[0].endswith(":") else 1])[:500] + (f" (in {test})" if test else "")
    report(event, message=message, where=f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "")


def _watch_exceptions() -> None:
    show = sys.excepthook

    def hook(*error: Any) -> None:
        _report_error("exception", error)
        show(*error)

    sys.excepthook = hook


def _watch_unittest() -> None:
    from unittest import TestResult

    def after(name: str, note: Any) -> None:
        real = getattr(TestResult, name)

        def method(self: Any, *arguments: Any, **keywords: Any) -> None:
            real(self, *arguments, **keywords)
            note(*arguments, *keywords.values())

        setattr(TestResult, name, method)

    def failed(test: Any, error: Any) -> None:
        if error:
            _report_error("unittest-failed", error, str(test).partition(" ")[0])

    after("startTestRun", lambda: report("unittest-started"))
    after("addSuccess", lambda test: report("unittest-passed"))
    after("addSkip", lambda test, reason: report("unittest-skipped", message=reason))
    after("addExpectedFailure", lambda test, error: report("unittest-skipped", message="expected to fail"))
    after("addSubTest", lambda test, part, error: failed(test, error))
    after("addFailure", failed)
    after("addError", failed)
