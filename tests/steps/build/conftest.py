import json
import os
import shutil
import subprocess
import sys

import pytest
from support.wheels import make_wheel

from wheelgrid.environment.images.recipe import read_pins
from wheelgrid.environment.images.toolchains import cached_toolchain
from wheelgrid.inside.compiler_files import LINKED, WrapperSettings


class Wrapper:
    """The compiler wrapper by itself, in a work folder: a call takes a tenth of the time of a whole build."""

    def __init__(self, root):
        self.root, self.source, self.ccache = root, root / "source", None
        for name in ("source", "objects", LINKED):
            (root / name).mkdir()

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
        root = str(self.root)
        settings = WrapperSettings(root, False, [], [], [f"{root}/source/python"], [], [], None, self.ccache, [], "")
        (self.root / "compiler.json").write_text(json.dumps(settings._replace(**changed)._asdict()))
        program, *arguments = command.split()
        start = "import sys; from wheelgrid.inside.compiler import main; sys.exit(main())"
        words = [sys.executable, "-c", start, self.root / "compiler.json", shutil.which(program) or program, *arguments]
        subprocess.run(words, cwd=self.source, env={**os.environ, **(env or {})}, check=True)


@pytest.fixture
def wrapper(tmp_path):
    return Wrapper(tmp_path)


@pytest.fixture
def caching_wrapper(wrapper, machine):
    wrapper.ccache = str(cached_toolchain(machine, "ccache", read_pins("x86_64", "ccache"), "x86_64") / "bin/ccache")
    return wrapper


@pytest.fixture
def pure_project(project):
    """For what holds of any build: this one only copies a wheel of pure Python, and so starts no compiler."""
    wheel = make_wheel(project.root, "tiny", "1.0", {"tiny/__init__.py": ""}, requires=["tinyfw"])
    project.configure(build={"command": f"cp {wheel.name} {{out}}"}).commit()
    return project
