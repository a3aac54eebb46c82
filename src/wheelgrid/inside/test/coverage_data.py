"""Measuring coverage over all of a suite's processes, under the project's own settings."""

from __future__ import annotations

import subprocess

from ..workspace import Workspace
from .tasks import RunSuite

# coverage.py reads the project's settings, in whichever file they are, and those that apply here are written out again.
_WRITE_SETTINGS = """\
import configparser, coverage, sys
given, folder, *modules = sys.argv[1:]
project = coverage.Coverage(config_file=given or True)
wanted = dict(run="branch source source_pkgs omit concurrency", report="omit exclude_lines partial_branches")
tables = {table: {key: project.get_option(f"{table}:{key}") for key in keys.split()} for table, keys in wanted.items()}
tables["run"].update(parallel=True, data_file=f"{folder}/data", source_pkgs=modules + tables["run"]["source_pkgs"])
settings = configparser.RawConfigParser()
for table, values in tables.items():
    settings[table] = {k: "\\n".join(v).replace("$", "$$") if type(v) is list else v for k, v in values.items() if v}
for name in ("measuring", "reporting"):
    with open(f"{folder}/{name}", "w", encoding="utf-8") as file:
        settings.write(file)
    settings.remove_option("run", "source")  # A report would cut these folders' names off its files' paths.
"""


def start_coverage(workspace: Workspace[RunSuite]) -> None:
    """Makes every later Python process measure the wheel's modules, and whatever the project's settings add."""
    task, folder = workspace.task, workspace.root / "coverage"
    folder.mkdir(exist_ok=True)
    command = [workspace.python, "-c", _WRITE_SETTINGS, task.coverage_config or "", str(folder), *task.modules]
    workspace.run(command, workspace.source, shown="read coverage.py's settings")
    (workspace.site / "wheelgrid_coverage.pth").write_text("import coverage; coverage.process_startup()\n")
    workspace.env["COVERAGE_PROCESS_START"] = str(folder / "measuring")


def combine_coverage(workspace: Workspace[RunSuite]) -> None:
    """Writes coverage.xml. The folder outlives each suite, so the last report covers them all."""
    del workspace.env["COVERAGE_PROCESS_START"]
    folder = workspace.root / "coverage"
    for arguments in (["combine", "--append"], ["xml", "-o", f"{folder}/coverage.xml"], ["report"]):
        command = [workspace.python, "-m", "coverage", *arguments, f"--rcfile={folder}/reporting"]
        subprocess.run(command, cwd=workspace.site, env=workspace.env)
