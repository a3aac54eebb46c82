"""Building one wheel."""

from __future__ import annotations

import json
import shlex
import subprocess
from pathlib import Path

from .toolchain import wrap_compilers
from .workspace import ProblemError, Result, Workspace, say, shell_arguments

_CALL_BACKEND = """\
import functools, importlib, json, os, sys
name, paths, settings, out = json.loads({arguments!r})
sys.path[:1] = [os.path.abspath(path) for path in paths]
module, _, attributes = name.partition(":")
backend = functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
backend.build_wheel(out, settings or None)
"""
_IMPORT_ALL = """\
import importlib, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except Exception:
        pass
"""


def compile_bytecode(workspace: Workspace) -> Result:
    """Importing compiles just the modules that are used, a small part of a framework."""
    env = {name: value for name, value in workspace.env.items() if name != "PYTHONDONTWRITEBYTECODE"}
    (workspace.site / "unpacked.pth").write_text("\n".join(map(str, sorted(workspace.root.glob("unpacked/*/site")))))
    command = [workspace.python, "-c", _IMPORT_ALL, *workspace.job["modules"]]
    subprocess.run(command, cwd=workspace.root / "home", env=env, capture_output=True)
    return {}


def run_version_command(workspace: Workspace) -> Result:
    command = workspace.job["command"]
    say(f"+ {command}")
    ended = subprocess.run(shell_arguments(command), cwd=workspace.source, env=workspace.env, stdout=subprocess.PIPE)
    if ended.returncode:
        raise ProblemError(exit_code=ended.returncode)
    return {"output": ended.stdout.decode(errors="replace").strip()}


def build(workspace: Workspace) -> Result:
    job = workspace.job
    out = workspace.root / "out"
    out.mkdir()
    workspace.env["WHEELGRID_OUT"] = str(out)
    wrap_compilers(workspace)
    command = job["command"] or f"cd {shlex.quote(job['package'])} && {_default_command(workspace, out)}"
    if job["shell"]:
        workspace.open_shell([*job["before"], f"({command})"])
    workspace.run_before_commands()
    workspace.run_shell(command)
    workspace.check_framework("the build")
    return {}


def _default_command(workspace: Workspace, out: Path) -> str:
    job = workspace.job
    if job["setup_script"]:
        return shlex.join(["python", job["setup_script"], "bdist_wheel", "--dist-dir", str(out)])
    script = workspace.root / "tools/backend/build_wheel.py"
    script.parent.mkdir(exist_ok=True)
    arguments = json.dumps([job["backend"], job["backend_path"], job["config_settings"], str(out)])
    script.write_text(_CALL_BACKEND.format(arguments=arguments), encoding="utf-8")
    return shlex.join(["python", str(script)])
