import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.project import CELL, PUSH

pytestmark = pytest.mark.shared_wheel
A, B, ARM = f"{CELL}-a", f"{CELL}-b", f"{CELL.replace('x86_64', 'aarch64')}-a"


@pytest.fixture
def nox(project, tmp_path):
    matrix = {"flavor": ["a", "b"], "include": [{"arch": "aarch64", "flavor": "a"}]}
    publish = {"to": f"{tmp_path.as_uri()}/bucket/{{flavor}}/", "branches": ["main"], "when": {"arch": "x86_64"}}
    project.configure(matrix=matrix, event={"pr": {"cells": [A]}}, publish=[publish])
    project.write({"noxfile.py": 'import wheelgrid.nox\n\nwheelgrid.nox.register("wheelgrid.toml")\n'}).commit()

    def call(*arguments, code=0, env=None, then=()):
        command = [sys.executable, "-m", "nox", *arguments, "--", "--runtime", "host", *then]
        result = subprocess.run(command, cwd=project.root, env=project.environment(env), capture_output=True, text=True)
        assert "Traceback" not in result.stderr + result.stdout
        assert not re.search(r"(?m)^(?!nox )[\w.]+ > ", result.stderr), "a library's log is showing"
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return call


def statuses(folder):
    return {cell["id"]: cell["status"] for cell in json.loads((folder / "run.json").read_text())["cells"]}


def test_only_build_ops_runs_by_default_and_tags_select_cells(nox):
    def selected(*arguments):
        return [line.split()[1] for line in nox("-l", *arguments).splitlines() if line.startswith("* ") and "(" in line]

    assert selected() == [f"build_ops({cell})" for cell in (A, B, ARM)]
    assert selected("-s", "build_ops", "-t", "b") == [f"build_ops({B})"]
    assert selected("-s", "test_ops", "-t", "aarch64") == [f"test_ops({ARM})"]
    assert {"pr", "push", "nightly", "repro"} <= set(nox("-l").split())


@pytest.mark.parametrize("mode", [[], ["-j", "2", "--allow-parallel"]], ids=["serial", "parallel"])
def test_all_sessions_of_one_call_share_one_run_folder_and_one_lock(nox, index, mode):
    output = nox("-s", "build_ops", *mode)
    (folder,) = {line.removeprefix("Run folder: ") for line in output.splitlines() if line.startswith("Run folder")}
    assert statuses(Path(folder)) == {A: "passed", B: "passed", ARM: "skipped"}
    assert [path for path, _ in index.requests].count("/tinyfw/") == 1
    assert folder in nox("-s", f"test_ops({B})", *mode)
    nox("-s", f"build_ops({ARM})", *mode, code=2)


def test_a_failed_cell_fails_its_session_and_prints_the_nox_replay(nox, project, tmp_path):
    project.configure(override=[{"when": {"flavor": "b"}, "build": {"before": ["false"]}}])
    output = nox("-s", "build_ops", env={"WHEELGRID_RUN": str(tmp_path / "run")}, code=1)
    assert f"build_ops({A}): success" in output
    assert f"build_ops({B}): aborted" in output
    assert f"replay: nox -s repro -- {tmp_path}/run/cells/{B}/cell.json" in output
    assert "The outcome matches" in nox("-s", "repro", then=[f"{tmp_path}/run/cells/{B}/cell.json"], code=1)


def test_only_the_push_session_uploads(nox, tmp_path):
    nox("-s", "pr", env={"WHEELGRID_RUN": str(tmp_path / "pr")}, then=PUSH)
    assert statuses(tmp_path / "pr") == {A: "passed"}
    nox("-s", "build_ops", then=PUSH)
    nox("-s", "push", env={"GITHUB_EVENT_NAME": "pull_request"}, then=PUSH[2:], code=1)
    assert not (tmp_path / "bucket").exists()
    nox("-s", "push", then=PUSH[2:])
    assert len(list(tmp_path.glob("bucket/*/tiny/*.whl"))) == 2


def test_a_bad_matrix_is_a_clear_error(nox, project):
    project.configure(tset={})
    assert "Did you mean 'test'?" in nox("-l", code=2)
