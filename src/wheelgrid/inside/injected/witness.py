"""Installed in a test environment: each Python process of a suite reports there what an exit code would not show."""

# This runs at every start of Python, so it imports little, and late.
# ruff: noqa: PTH100, PTH118, PTH120, PTH123, PTH113, PTH115, PTH202

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.environ.get("WHEELGRID_PYTEST", ""))
RANK = os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK")
GPU_USED = "gpu-used"
_PROBE = "cuDevicePrimaryCtxGetState"
# A host without GPUs rightly lacks the driver, and Paddle's stub tries a library of operators as a module.
_LEFT_TO_THE_AUDIT = ("cannot open shared object", "does not define module export function")


def install() -> None:
    """Starts reporting, if this process belongs to a suite."""
    if not FOLDER:
        return
    if os.environ.get("WHEELGRID_GPUS"):
        _at_end(note_gpu_use)
    _watch_extensions()
    # A launcher gives each rank a log file of its own.
    if RANK and os.path.isfile("/proc/self/fd/1"):
        report("log", path=os.readlink("/proc/self/fd/1"), start=os.path.getsize("/proc/self/fd/1"))
    if os.environ.get("WHEELGRID_SCRIPT"):
        _watch_script()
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


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(real, *arguments, **keywords))


def _at_end(note: Any) -> None:
    def first(real: Any, *arguments: Any, **keywords: Any) -> None:
        note()
        real(*arguments, **keywords)

    atexit.register(note)
    # These skip atexit, and a forked worker ends by the first.
    for name in ("_exit", "execv", "execve"):
        _wrap(os, name, first)


def _watch_extensions() -> None:
    """A package may fall back to Python, and a test may skip, where an extension module does not load."""
    from importlib.machinery import ExtensionFileLoader

    guard = sys.modules["wheelgrid_import_guard"]
    failed: dict[str, str] = {}

    def load(real: Any, loader: Any, argument: Any) -> Any:
        failed.pop(loader.path, None)
        try:
            return real(loader, argument)
        except Exception as error:
            if guard.is_in_wheel(loader.name) and not any(words in str(error) for words in _LEFT_TO_THE_AUDIT):
                failed[loader.path] = f"{type(error).__name__}: {error}"
            raise

    def tell() -> None:
        for path, message in failed.items():
            report("unloadable", file=os.path.relpath(path, guard.SITE), message=message.partition("\n")[0][:300])

    _wrap(ExtensionFileLoader, "create_module", load)
    _wrap(ExtensionFileLoader, "exec_module", load)
    _at_end(tell)


def _watch_script() -> None:
    """Reports how the process that runs the file ends, since a launcher or a shell's `wait` may drop its exit code."""
    script = os.path.join(os.environ["WHEELGRID_SOURCE"], os.environ["WHEELGRID_FILE"])
    if os.environ["WHEELGRID_SCRIPT"] == "started" or os.path.realpath(sys.argv[0]) != os.path.realpath(script):
        return
    # A copy that the script starts is its own business.
    os.environ["WHEELGRID_SCRIPT"] = "started"
    latest: Any = None

    def leave(real: Any, status: Any = None) -> None:
        nonlocal latest
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") == "__main__":
            frame = frame.f_back
        # Below a test framework it may well be caught.
        latest = frame.f_globals.get("__name__") == "__main__" and (frame, frame.f_lasti, status)
        real(status)

    def tell() -> None:
        went_no_further = latest and latest[0].f_lasti == latest[1]
        report("script-ended", status=latest[2] if went_no_further else None)

    _wrap(sys, "exit", leave)
    report("script-started", optimized=sys.flags.optimize)
    _at_end(tell)


def _report_error(event: str, error: Any, test: str = "") -> None:
    import traceback

    kind, value, trace = error
    source = f"{os.environ['WHEELGRID_SOURCE']}/"
    frames = [frame for frame in traceback.extract_tb(trace) if os.path.abspath(frame.filename).startswith(source)]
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
        def method(real: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
            real(self, *arguments, **keywords)
            note(*arguments, *keywords.values())

        _wrap(TestResult, name, method)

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
