"""A user's git checkout, and the wheelgrid command run in it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from support.warm import WarmStart

WARM = WarmStart()
REPOSITORY = Path(__file__).parents[2]
PROJECTS = REPOSITORY / "tests" / "projects"
PYTHON = f"3.{min(sys.version_info.minor, 13)}"
OTHER_PYTHON = "3.11" if PYTHON == "3.12" else "3.12"
CELL = f"cpu-py{PYTHON.replace('.', '')}-x86_64"
CUDA_CELL = CELL.replace("cpu", "cu130")
PUSH = ("--event", "push", "--ref", "refs/heads/main")


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    command = ["git", *identity, "-c", "maintenance.auto=false", "-C", str(folder), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {to_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def write_toml(path, tables):
    path.write_text("".join(f"{key} = {to_toml(value)}\n" for key, value in tables.items()))


@dataclass
class Result:
    code: int
    out: str
    err: str
    folder: Path | None

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def record_file(self, cell=None):
        (path,) = self.folder.glob(f"cells/{cell or '*'}/cell.json")
        return path

    def record(self, cell=None):
        return json.loads(self.record_file(cell).read_text())

    def cause(self, cell=None):
        return self.record(cell)["cause"]

    def log(self, step, cell=None):
        return self.record_file(cell).with_name(f"{step}.log").read_text()

    def wheel(self, cell=None):
        return self.record_file(cell).with_name(self.record(cell)["wheel"]["name"])


class Project:
    """`root` is the checkout; run folders and the runner file lie beside it. Projects of one `salt` share objects."""

    def __init__(self, root, env, runner, salt=None):
        self.root, self.env, self.runner = root, dict(env), dict(runner)
        self.salt = salt or uuid.uuid4().hex
        self.runtime = "host"
        self.tables = {}

    def copy_from(self, template):
        shutil.copytree(template, self.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        git(self.root, "init", "-q", "-b", "main")
        # The cache outlives the tests, and none may be served what an earlier wheelgrid compiled.
        for source in self.root.glob("csrc/*"):
            source.write_text(f"{source.read_text()}typedef int unique_{self.salt};\n")
        return self

    def clone(self, name, *options):
        git(self.root.parent, "clone", "-q", *options, self.root.as_uri(), name)
        return self.at(self.root.parent / name)

    def at(self, root):
        other = Project(root, self.env, self.runner)
        other.runtime, other.tables = self.runtime, self.tables
        return other

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))
        return self

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))
        return self

    def configure(self, **tables):
        """Adds keys to the tables of wheelgrid.toml; None takes a table away."""
        merged = {k: {**self.tables.get(k, {}), **v} if isinstance(v, dict) else v for k, v in tables.items()}
        self.tables = {key: value for key, value in {**self.tables, **merged}.items() if value is not None}
        write_toml(self.root / "wheelgrid.toml", self.tables)
        return self

    def commit(self, message="change"):
        git(self.root, "add", "-A")
        # Equal commits of two tests would share their wheel.
        git(self.root, "commit", "-q", "--allow-empty", "-m", message, "-m", uuid.uuid4().hex)
        return git(self.root, "rev-parse", "HEAD")

    def environment(self, env=None):
        runner = self.root.parent / f"runner-{uuid.uuid4().hex[:8]}.toml"
        write_toml(runner, self.runner)
        return {**os.environ, "WHEELGRID_RUNNER": str(runner), **self.env, **(env or {})}

    def _complete(self, arguments, folder):
        """`folder` is the run folder: a path, "new", or None to leave the choice to wheelgrid."""
        folder = self.root.parent / f"run-{uuid.uuid4().hex[:8]}" if folder == "new" else folder
        added = ["--run-dir", str(folder)] if folder else []
        added += ["--runtime", self.runtime] if self.runtime and "--runtime" not in arguments else []
        return [*map(str, arguments), *added], folder

    def start(self, *arguments, folder="new", env=None, before=(), **options):
        arguments, folder = self._complete(arguments, folder)
        command = [*before, sys.executable, "-m", "wheelgrid", *arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, cwd=self.root, env=self.environment(env), text=True, **pipes | options)
        process.folder = folder
        return process

    def wheelgrid(self, *arguments, code=0, typed="", folder="new", env=None, **options):
        read_at_start = any(name.startswith(("PYTHON", "LD_", "LC_", "LANG", "TZ")) for name in self.env | (env or {}))
        if options or read_at_start or not WARM.lock.acquire(blocking=False):
            return finish(self.start(*arguments, folder=folder, env=env, **options), code, typed)
        try:
            arguments, folder = self._complete(arguments, folder)
            return _checked(Result(*WARM.run(arguments, self.root, self.environment(env), typed), folder), code)
        finally:
            WARM.lock.release()


def finish(process, code=0, typed=""):
    try:
        out, err = process.communicate(typed, timeout=1200)
    finally:
        process.kill()
    return _checked(Result(process.returncode, out, err, process.folder), code)


def _checked(result, code):
    assert "Traceback (most recent call last)" not in result.err, result.text
    assert "A bug in wheelgrid" not in result.text, result.text
    if code is not None and result.code != code:
        logs = result.folder.glob("cells/*/*.log") if result.folder else ()
        tails = "".join(f"\n--- {log}\n{log.read_text()[-1500:]}" for log in logs)
        raise AssertionError(f"exit {result.code}, not {code}\n{result.text}{tails}")
    return result
