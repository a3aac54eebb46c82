import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.wheels import make_wheel

import wheelgrid
from wheelgrid.inside.build.toolchain import wrapper_command
from wheelgrid.inside.compiler.files import LINKED, OBJECTS, SLOTS, WrapperSettings
from wheelgrid.inside.compiler.python_bindings import write_stand_ins
from wheelgrid.steps.build.provenance import read_compiles


class Wrapper:
    """The compiler wrapper by itself, in a work folder: a call takes a tenth of the time of a whole build."""

    def __init__(self, root):
        self.root, self.source = root, root / "source"
        for name in ("source", "tools", OBJECTS, SLOTS, LINKED):
            (root / name).mkdir(parents=True)
        write_stand_ins(root)

    def write(self, files):
        """None removes a file, and "-> TARGET" makes a symlink."""
        for name, text in files.items():
            path = self.source / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if text and text.startswith("-> "):
                path.symlink_to(text[3:])
            elif text is not None:
                path.write_text(text)
                path.chmod(0o755)
        return self

    def __call__(self, command, env=None, **changed):
        """Returns what the cache says of the command's file."""
        assert self.start(command, env, **changed).wait() == 0
        return (read_compiles(self.root) or [None])[-1]

    def cold(self, command, env=None, **changed):
        """As under --no-cache."""
        (self.root / OBJECTS).rename(self.root / "aside")
        try:
            return self(command, env, **changed)
        finally:
            (self.root / "aside").rename(self.root / OBJECTS)

    def start(self, command, env=None, cwd=".", **changed):
        root = str(self.root)
        pool = {"jobs": 2, "cores": 2, "memory": 8 << 30, "memory_per_job": 1 << 30}
        settings = WrapperSettings(
            root, False, [], [], [f"{root}/source/python"], [], [], None, True, False, identity="", **pool
        )
        with tempfile.NamedTemporaryFile("w", dir=root, delete=False) as file:
            json.dump(settings._replace(**changed)._asdict(), file)
        program, *arguments = command.split()
        words = [*wrapper_command(Path(wheelgrid.__file__).parent), file.name, shutil.which(program) or program]
        return subprocess.Popen([*words, *arguments], cwd=self.source / cwd, env={**os.environ, **(env or {})})


@pytest.fixture
def wrapper(tmp_path):
    return Wrapper(tmp_path)


@pytest.fixture
def pure_project(project):
    """For what holds of any build: this one only copies a wheel of pure Python, and so starts no compiler."""
    wheel = make_wheel(project.root, "tiny", "1.0", {"tiny/__init__.py": ""}, requires=["tinyfw"])
    project.configure(build={"command": f"cp {wheel.name} {{out}}"}).commit()
    return project
