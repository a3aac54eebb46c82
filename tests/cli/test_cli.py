import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys

import pytest
from support.project import CELL, finish, wait_until

from wheelgrid.cli import screen
from wheelgrid.cli.main import command_named, parse
from wheelgrid.cli.parser import COMMANDS, make_parser
from wheelgrid.machine.progress import StepStarted


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_example_is_one_that_it_accepts(name):
    words = shlex.split(COMMANDS[name][1].partition(">")[0])
    assert parse(make_parser(), [name, *words]).command == name
    assert parse(make_parser(name), [name, *words]) == parse(make_parser(), [name, *words])
    assert callable(command_named(name))


def test_bad_configuration_is_exit_2_before_any_download(project, index):
    result = project.configure(build={"gpu-arch": ["8.0"]}).wheelgrid("run", "--json", code=2)
    assert (
        result.err
        == f"wheelgrid: {project.root}/wheelgrid.toml: unknown key 'build.gpu-arch'.\nDid you mean 'gpu-archs'?\n"
    )
    assert result.json["exit_code"] == 2
    assert (index.requests, result.folder.exists()) == ([], False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "-m", "missing.toml"], "Cannot read"),
        (["plan", "-m", "tests"], "Is a directory"),
        (["plan", "--source", "/"], "is not in a git checkout"),
        (["plan", "--event", "push"], "must say what was pushed"),
        (["plan", "--runner", "setup.py"], "is not valid TOML"),
        (["lock", "--lock", "setup.py"], "is not valid JSON"),
        (["test"], "holds no run"),
        (["test", "--from", "tests"], "holds no run folder"),
        (["audit", "missing.whl"], "missing.whl"),
        (["audit", "setup.py", "--cuda", "new"], "is not a CUDA version"),
        (["gc", "--size", "big"], "is not a size"),
        (["run", "--jobs", "0"], "not a whole number above 0"),
    ],
)
def test_bad_usage_is_exit_2_with_the_reason(project, arguments, words):
    assert words in project.wheelgrid(*arguments, code=2).err


def test_the_matrix_is_found_in_the_documented_order(project):
    def cells(*arguments, **options):
        return [cell["id"] for cell in project.wheelgrid("plan", "--json", *arguments, **options).json["cells"]]

    project.write({f"{name}.toml": f'[matrix]\ncuda = "{name}"\npython = "3.12"' for name in ("cu129", "cu132")})
    assert cells() == [CELL]
    project.edit("pyproject.toml", "[project]", '[tool.wheelgrid.matrix]\ncuda = "cu130"\npython = "3.12"\n[project]')
    assert cells() == ["cu130-py312-x86_64"]
    assert cells(env={"WHEELGRID_MATRIX": "cu129.toml"}) == ["cu129-py312-x86_64"]
    assert cells("-m", "cu132.toml", env={"WHEELGRID_MATRIX": "cu129.toml"}) == ["cu132-py312-x86_64"]


def test_a_source_that_is_not_a_checkouts_root_is_pointed_out(project):
    assert f"tests is only a folder of {project.root}" in project.wheelgrid("plan", "--source", "tests").out


def test_ctrl_c_does_not_wait_for_an_index_that_never_answers(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.configure(framework={"index": f"http://127.0.0.1:{silent.getsockname()[1]}/"})
        process = project.start("run")
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            # Far below the 180 s for which a request waits.
            assert process.wait(90) == 130
    assert finish(process, 130).err == "wheelgrid: Interrupted.\n"


def on_a_terminal(project, env):
    ours, theirs = pty.openpty()
    process = project.start("run", stdout=theirs, env={"TERM": "xterm-256color", **env})
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                shown += chunk
        except OSError:
            pass
    process.communicate()
    return shown.decode()


def test_a_terminal_gets_live_progress_and_colour_unless_told_not_to(project):
    coloured, plain = on_a_terminal(project, {}), on_a_terminal(project, {"NO_COLOR": "1"})
    assert f"{CELL}  build" in coloured
    assert "\x1b[32mpassed" in coloured
    assert "passed" in plain
    assert "\x1b[32m" not in plain


def test_on_github_a_failure_is_annotated_and_log_text_stays_text(project, tmp_path):
    message = "\\x1b[2J<script>[red]x[/red] ::set-env name=A::1 ##[group] 100%"
    project.write({"tests/test_answer.py": f"def test_a():\n    raise ValueError('{message}')\n"})
    files = {name: str(tmp_path / name) for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}
    env = {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": "pull_request", **files}
    folder = project.wheelgrid("lock", env=env).folder
    result = project.wheelgrid("run", env=env, folder=folder, code=1)
    assert "<script>[red]x[/red]" in result.out
    assert "\x1b" not in result.text
    assert "##[" not in result.out
    (annotation,) = (line for line in result.text.splitlines() if line.lstrip().startswith("::"))
    assert annotation.startswith(f"::error title={CELL}%3A failed at test,file=tests/test_answer.py,line=2::")
    assert "100%25" in annotation
    summary = (tmp_path / "GITHUB_STEP_SUMMARY").read_text()
    assert "&lt;script&gt;" in summary
    assert "<script>" not in summary
    outputs = dict(line.split("=", 1) for line in (tmp_path / "GITHUB_OUTPUT").read_text().splitlines())
    assert [cell["id"] for cell in json.loads(outputs["cells"])] == [CELL]


def test_the_shell_completes_commands_and_options(tmp_path):
    def completed(line):
        env = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line)), "_ARGCOMPLETE_IFS": " "}
        env["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "words")
        subprocess.run([sys.executable, "-m", "wheelgrid"], env=os.environ | env, check=True)
        return (tmp_path / "words").read_text().split()

    assert completed("wheelgrid rep") == ["repro", "report"]
    assert completed("wheelgrid run --no-") == ["--no-cache", "--no-test"]


def test_planning_imports_no_heavy_library(project):
    process = project.start("plan", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in finish(process).err.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"docker", "boto3", "baidubce", "ray", "requests", "rattler", "rich", "pypi_simple"}


def test_a_step_that_prints_nothing_is_reported_as_still_working(monkeypatch, capsys):
    monkeypatch.setattr(screen, "LONGEST_SILENCE", 0.05)
    with screen.Screen({}, False, "") as shown:
        shown.show(StepStarted(CELL, "build"))
        wait_until(lambda: re.search(f"Still working after .*{CELL}: build", capsys.readouterr().out), 30)
