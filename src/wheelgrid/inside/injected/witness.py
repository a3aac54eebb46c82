"""Each Python process of a suite reports here what cannot be seen from outside it."""

# ruff: noqa: PTH115, PTH116

from __future__ import annotations

import atexit
import marshal
import os
from _frozen_importlib_external import ExtensionFileLoader

from . import import_guard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

EVENTS = "events"
# Names the folder of one attempt, which holds its events and the settings for pytest.
FOLDER_VARIABLE = "WHEELGRID_ATTEMPT"
FOLDER = os.environ.get(FOLDER_VARIABLE, "")
RANK = os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK")


class Real:
    """The system's own functions. In a class, since freezegun and pyfakefs replace a module's globals."""

    open = staticmethod(os.open)
    read = staticmethod(os.read)
    write = staticmethod(os.write)
    close = staticmethod(os.close)
    access = staticmethod(os.access)
    getpid = staticmethod(os.getpid)
    dumps = staticmethod(marshal.dumps)
    READ = os.O_RDONLY
    APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    EXISTS = os.F_OK
    NO_LOAD = os.RTLD_NOLOAD


class _State:
    installed = False
    # The file to make once a process has had a CUDA context; empty in a suite with no GPU.
    gpu_mark = ""
    load_library: Any = None


def install(*, gpu_mark: str, watch_extensions: bool) -> None:
    """Starts reporting. Python may read a .pth file twice."""
    if _State.installed:
        return
    _State.installed = True
    _State.gpu_mark = gpu_mark
    if gpu_mark:
        at_end(note_gpu_use)
    if not FOLDER:
        return
    if watch_extensions:
        _watch_extensions()
    if RANK:
        _report_log()
    if os.environ.get("WHEELGRID_SCRIPT"):
        from . import script_witness

        script_witness.install()


def report(event: str, **details: Any) -> None:
    """Appends an event of plain values to the attempt's file. All processes share it, so its order is that of time."""
    fields = {"event": event, "pid": Real.getpid(), "rank": RANK, **details}
    try:
        _append(f"{FOLDER}/{EVENTS}", Real.dumps(fields).hex().encode() + b"\n")
    except Exception:
        return  # The job misses the event, and a test with no outcome fails its suite.


def _append(path: str, data: bytes) -> None:
    descriptor = Real.open(path, Real.APPEND, 0o666)
    try:
        Real.write(descriptor, data)
    finally:
        Real.close(descriptor)


def read(path: str) -> bytes:
    """Returns a file's bytes, whatever has become of `open`."""
    descriptor = Real.open(path, Real.READ)
    try:
        return b"".join(iter(lambda: Real.read(descriptor, 1 << 16), b""))
    finally:
        Real.close(descriptor)


def _report_log() -> None:
    """A launcher gives each rank a log file of its own."""
    if os.path.isfile("/proc/self/fd/1"):  # noqa: PTH113
        report("log", path=os.readlink("/proc/self/fd/1"), start=os.stat("/proc/self/fd/1").st_size)


class Announced:
    """Stands for a built-in function, and calls `before` first. Like that, it pickles by name and never binds."""

    def __init__(self, module: Any, name: str, before: Callable[..., None]) -> None:
        self._real = getattr(module, name)
        self._before = before
        self.__module__ = module.__name__
        self.__name__ = self.__qualname__ = name
        self.__wrapped__ = self._real
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._before(*arguments)
        return self._real(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


def at_end(note: Callable[[], None]) -> None:
    """Calls `note` when the process ends, also by os._exit, as a forked worker does."""
    atexit.register(note)
    Announced(os, "_exit", lambda *_: note())


def prepare_gpu_check() -> None:
    """Takes what the check needs, before a test can replace it."""
    if _State.gpu_mark and not _State.load_library:
        from ctypes import CDLL

        _State.load_library = CDLL


def note_gpu_use() -> None:
    """Leaves the mark if this process has a CUDA context. It neither loads nor starts the driver."""
    if not _State.gpu_mark or Real.access(_State.gpu_mark, Real.EXISTS):
        return
    try:
        prepare_gpu_check()
        if _has_context(_State.load_library("libcuda.so.1", Real.NO_LOAD)):
            _append(_State.gpu_mark, b"")
    except Exception:
        return  # Mostly, the driver is not loaded.


def _has_context(driver: Any) -> bool:
    from ctypes import byref, c_int, c_void_p

    count, flags, active, current = c_int(), c_int(), c_int(), c_void_p()
    driver.cuDeviceGetCount(byref(count))
    for device in range(count.value):
        if driver.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active)) == 0 and active:
            return True
    return driver.cuCtxGetCurrent(byref(current)) == 0 and bool(current)


def _watch_extensions() -> None:
    """A package may fall back to Python, and a test may skip, where an extension module does not load."""
    for step in ("create_module", "exec_module"):
        setattr(ExtensionFileLoader, step, _watched(step))


def _watched(step: str) -> Callable[..., Any]:
    real = getattr(ExtensionFileLoader, step)

    def load(loader: Any, argument: Any) -> Any:
        file = import_guard.path_in_wheel(loader.name, loader.path)
        try:
            result = real(loader, argument)
        except Exception as error:
            if file and not _is_for_want_of_something_else(error):
                first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
                report("unloadable", file=file, message=first_line[:300])
            raise
        if file and step == "exec_module":
            report("loaded", file=file)
        return result

    return load


def _is_for_want_of_something_else(error: Exception) -> bool:
    """An extra may be missing, a host without GPUs lacks the driver, and Paddle tries a plain library as a module."""
    if isinstance(error, ModuleNotFoundError) and error.name and not import_guard.is_in_wheel(error.name):
        return True
    return "cannot open shared object" in str(error) or "does not define module export function" in str(error)
