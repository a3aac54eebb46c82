"""Runs `python -m wheelgrid` in forks of a process that has done its imports, which are a quarter of a small run."""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_LIBRARIES = ("pypi_simple", "requests", "tenacity", "installer.sources", "elftools.elf.elffile", "docker")


class WarmStart:
    """Runs one command at a time."""

    def __init__(self):
        self.lock, self._server = threading.Lock(), None

    def run(self, arguments, cwd, env, typed):
        """Returns the exit code, the output and the error output."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = self._server or subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "0").write_text(typed)
            print(json.dumps([arguments, cwd, env, folder], default=str), file=self._server.stdin, flush=True)
            code = int(self._server.stdout.readline())
            return code, Path(folder, "1").read_text(), Path(folder, "2").read_text()

    def close(self):
        if self._server:
            self._server.communicate()


def _import_everything():
    for module in pkgutil.walk_packages(importlib.import_module("wheelgrid").__path__, "wheelgrid."):
        if module.name.split(".")[1] in ("cli", "runs", "steps") and "ray" not in module.name:
            importlib.import_module(module.name)
    for name in _LIBRARIES:
        importlib.import_module(name)
    models = [importlib.import_module("wheelgrid.model.stored").Value]
    for model in models:
        models += model.__subclasses__()
        with contextlib.suppress(NameError):
            model.model_rebuild()
    gc.freeze()


def _serve():
    _import_everything()
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        sys.argv[1:], cwd, env, folder = json.loads(line)
        for number in range(3):
            os.dup2(os.open(f"{folder}/{number}", os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
        os.chdir(cwd)
        sys.path.insert(0, cwd)
        os.environ.clear()
        os.environ.update(env)
        signal.alarm(1200)
        runpy.run_module("wheelgrid", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
