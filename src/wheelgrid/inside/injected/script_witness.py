"""What a test that is a script reports: how it ended, and what unittest counted in it."""

# ruff: noqa: PTH118

from __future__ import annotations

import os
import sys

from . import witness
from .import_guard import Settings
from .witness import Announced, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STARTED = "started"
# A process that the script starts is the script's business: it may be meant to fail.
_IS_CHILD = os.environ.get("WHEELGRID_SCRIPT") == _STARTED
_PID = os.getpid()


def install() -> None:
    """Watches unittest in each process of the command, and the end of the one that runs the file."""
    sys.meta_path.insert(0, _UnittestWatch)
    # Another .pth file may have imported it already.
    _UnittestWatch.find_spec("unittest.case")
    script = os.path.join(Settings.source, os.environ.get("WHEELGRID_FILE", ""))
    if not sys.argv or os.path.realpath(sys.argv[0]) != os.path.realpath(script):
        return
    _watch_exceptions()
    if not _IS_CHILD:
        os.environ["WHEELGRID_SCRIPT"] = _STARTED
        _watch_end()


def _watch_end() -> None:
    """A launcher or a shell's `wait` may drop the exit code."""
    # The outermost frame, its place and the status, at the latest call of sys.exit from the script's own code.
    latest: Any = None

    def note_exit(status: Any = None, *_: Any) -> None:
        nonlocal latest
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") == "__main__":
            frame = frame.f_back
        # Below a test framework it may well be caught.
        is_scripts_own = frame.f_globals.get("__name__") == "__main__"
        latest = (frame, frame.f_lasti, status) if is_scripts_own else None

    def tell(*_: Any) -> None:
        went_no_further = latest and latest[0].f_lasti == latest[1]
        report("script-ended", status=_plain_status(latest[2]) if went_no_further else 0)

    def hand_over(*_: Any) -> None:
        witness.note_gpu_use()
        tell()

    Announced(sys, "exit", note_exit)
    Announced(os, "execv", hand_over)
    Announced(os, "execve", hand_over)
    witness.at_end(tell)
    report("script-started", optimized=sys.flags.optimize)


def _plain_status(status: Any) -> int | str:
    if status is None or isinstance(status, int):
        return int(status or 0)
    return f"{status}"


def _watch_exceptions() -> None:
    show = sys.excepthook

    def hook(*error: Any) -> None:
        _report_error("exception", error)
        show(*error)

    sys.excepthook = hook


def _report_error(event: str, error: Any, test: str = "") -> None:
    kind, value, trace = error
    frames = []
    while trace:
        frames.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno))
        trace = trace.tb_next
    try:
        message = f"{kind.__name__}: {value}"
    except Exception:
        message = kind.__name__
    is_child = _IS_CHILD or witness.Real.getpid() != _PID
    report(event, message=message[:2000], frames=frames, test=test, is_child=is_child)


class _UnittestWatch:
    """Finds nothing. It only waits for unittest, so that a script which never imports that does not get it."""

    is_watching = False

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        result = getattr(sys.modules.get("unittest.result"), "TestResult", None)
        if name == "unittest.case" and result and not cls.is_watching:
            cls.is_watching = True
            _watch_unittest(result)


def _watch_unittest(result: Any) -> None:
    def after(name: str, note: Any) -> None:
        real = getattr(result, name)

        def method(self: Any, *arguments: Any, **keywords: Any) -> None:
            real(self, *arguments, **keywords)
            if _is_outermost_run(self):
                note(self, *arguments, *keywords.values())

        setattr(result, name, method)

    def ended(test: Any, error: Any) -> None:
        if error:
            _report_error("unittest-failed", error, str(test).partition(" ")[0])
        else:
            report("unittest-passed")

    after("stopTestRun", lambda run: report("unittest-ran", count=run.testsRun))
    after("addSuccess", lambda _, test: ended(test, None))
    after("addSkip", lambda _, test, reason: report("unittest-skipped", message=f"{reason}"))
    after("addExpectedFailure", lambda _, test, error: report("unittest-skipped", message="expected to fail"))
    after("addSubTest", lambda _, test, part, error: ended(test, error))
    after("addFailure", lambda _, test, error: ended(test, error))
    after("addError", lambda _, test, error: ended(test, error))


def _is_outermost_run(result: Any) -> bool:
    """Whether a runner prints this result. A test of a test helper runs cases too, and some are meant to fail."""
    if not any(kind.__name__ == "TextTestResult" for kind in type(result).__mro__):
        return False
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "pytest_runtest_call":
            return False
        is_a_case = frame.f_code.co_name == "run" and frame.f_globals.get("__name__") == "unittest.case"
        if is_a_case and frame.f_locals.get("result") is not result:
            return False
        frame = frame.f_back
    return True
