import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from setup.github_stand_in import GitHub, fill, read_pairs, read_yaml
from support.project import OTHER_PYTHON, PYTHON, REPOSITORY, Project, git, write_toml
from support.wheels import make_wheel

from wheelgrid.setup.init.workflows import secrets_for, workflow_files

OURS = REPOSITORY / ".github"
CELLS = ".github/workflows/wheelgrid-cells.yml"
SECRETS = {"BOS_ACCESS_KEY_ID": "stand-in-access", "BOS_SECRET_ACCESS_KEY": "stand-in-secret"}


@pytest.fixture
def empty(tmp_path):
    git(tmp_path, "init", "-q")
    return Project(tmp_path, {}, {})


def lint(tool, root):
    return subprocess.run([tool("actionlint"), "-no-color"], cwd=root, capture_output=True, text=True)


def test_this_repository_uses_what_init_writes():
    expected = workflow_files("matrices/ops-nightly.toml", "main", ".")
    assert {name: (REPOSITORY / name).read_text() for name in expected} == expected


def test_actionlint_accepts_this_repositorys_workflows(tool, empty):
    empty.write({str(path.relative_to(REPOSITORY)): path.read_text() for path in OURS.rglob("*.yml")})
    result = lint(tool, empty.root)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        (CELLS, "needs: lock", "needs: plan", 'needs job "plan" which does not exist'),
        (CELLS, "{ requirement:", "{ source:", 'input "source" is not defined'),
        (
            ".github/workflows/wheelgrid-pr.yml",
            "cells.yml",
            "cells.yml\n    with: { cuda: x }",
            '"cuda" is not defined',
        ),
        (".github/workflows/wheelgrid-push.yml", "outputs.uploads", "outputs.upload", '"upload" is not defined'),
    ],
)
def test_actionlint_rejects_a_call_of_what_does_not_exist(tool, empty, name, old, new, complaint):
    empty.write(workflow_files("a folder/matrix.toml", "main", None))
    assert lint(tool, empty.root).returncode == 0
    result = lint(tool, empty.edit(name, old, new).root)
    assert result.returncode == 1
    assert complaint in result.stdout


def test_no_expression_reaches_a_shell_and_only_publish_names_a_secret():
    with_secrets, scripts = [], []
    for path in OURS.rglob("*.yml"):
        content = read_yaml(path)
        assert "pull_request_target" not in content.get("on", ())
        assert "secrets" not in json.dumps(content.get("env"))
        for name, job in content.get("jobs", {"action": content.get("runs", {})}).items():
            scripts += [step["run"] for step in job.get("steps", ()) if "run" in step]
            with_secrets += [(path.name, name)] * ("secrets" in json.dumps(job))
    assert scripts
    assert not [script for script in scripts if "${{" in script]
    assert with_secrets == [("wheelgrid-push.yml", "publish")]


@pytest.mark.parametrize(
    ("arch", "gpus", "builder", "tester"),
    [
        ("x86_64", 0, "ubuntu-24.04", "ubuntu-24.04"),
        ("x86_64", 2, "ubuntu-24.04", "gpu"),
        ("aarch64", 0, "ubuntu-24.04-arm", "ubuntu-24.04-arm"),
        ("aarch64", 1, "ubuntu-24.04-arm", "gpu-arm"),
    ],
)
def test_only_tests_that_need_gpus_go_to_a_gpu_runner(arch, gpus, builder, tester):
    jobs, context = read_yaml(REPOSITORY / CELLS)["jobs"], {"matrix": {"cell": {"arch": arch, "gpus": gpus}}}
    assert [fill(jobs[name]["runs-on"], context) for name in ("build", "test")] == [builder, tester]


@pytest.mark.slow
def test_the_installing_step_takes_a_url_and_never_the_bare_name(tmp_path):
    step = read_yaml(OURS / "actions/wheelgrid/action.yml")["runs"]["steps"][2]
    env = {**os.environ, "RUNNER_TEMP": str(tmp_path), "GITHUB_PATH": str(tmp_path / "path"), "PIP_NO_INDEX": "1"}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "DEFAULT": ""}

    def install(given):
        return subprocess.run(["bash", "-e", "-c", step["run"]], env=env | {"GIVEN": given}, capture_output=True)

    refused = install("")
    assert refused.returncode and b"Set DEFAULT in" in refused.stderr
    stand_in = make_wheel(tmp_path, "wheelgrid", "0", {"stand_in.py": ""})
    # As for a pull request from a fork, which gets no variables.
    env["DEFAULT"] = f"wheelgrid @ {stand_in.as_uri()}"
    assert install("").returncode == 0
    programs = Path((tmp_path / "path").read_text().strip())
    assert subprocess.run([programs / "python", "-c", "import stand_in"]).returncode == 0


def test_setup_python_is_only_for_a_runner_with_no_python_of_its_own(tmp_path):
    look, setup = read_yaml(OURS / "actions/wheelgrid/action.yml")["runs"]["steps"][:2]

    def needs_setup():
        (tmp_path / "output").write_text("")
        env = {"PATH": str(tmp_path), "GITHUB_OUTPUT": tmp_path / "output"}
        subprocess.run([shutil.which("bash"), "-ec", look["run"]], env=env, check=True)
        return fill(setup["if"], {"steps": {"python": {"outputs": read_pairs(tmp_path / "output")}}})

    (tmp_path / "python3").symlink_to(shutil.which("false"))
    assert needs_setup()
    (tmp_path / "python3.11").symlink_to(sys.executable)
    assert not needs_setup()


def test_the_publish_job_gets_the_credentials_that_the_matrix_names(tmp_path):
    publish = [{"to": "bos://wheels/", "branches": ["main"], "credentials": "index"}]
    cache = {"url": "s3://wheels/", "credentials": "cache"}
    write_toml(tmp_path / "m.toml", {"matrix": {"cuda": "cpu", "python": "3.12"}, "publish": publish, "cache": cache})
    files = workflow_files("m.toml", "main", None, secrets_for(tmp_path / "m.toml"))
    (tmp_path / "push.yml").write_text(files[".github/workflows/wheelgrid-push.yml"])
    env = read_yaml(tmp_path / "push.yml")["jobs"]["publish"]["steps"][-1]["env"]
    for name in ("BOS_ACCESS_KEY_ID", "BOS_SECRET_ACCESS_KEY_INDEX", "AWS_SESSION_TOKEN_CACHE"):
        assert fill(env[name], {"secrets": {name: "value"}}) == "value"


def test_only_a_publish_job_that_needs_them_gets_rights_to_release(tool, empty):
    def publish_job(*destinations):
        entries = [{"to": to, "tags": ["v*"]} for to in destinations]
        write_toml(empty.root / "m.toml", {"matrix": {"cuda": "cpu", "python": "3.12"}, "publish": entries})
        empty.write(workflow_files("m.toml", "main", None, secrets_for(empty.root / "m.toml")))
        assert lint(tool, empty.root).stdout == ""
        return read_yaml(empty.root / ".github/workflows/wheelgrid-push.yml")["jobs"]["publish"]

    assert publish_job("s3://wheels/")["permissions"] == {"contents": "read"}
    job = publish_job("pypi", "github://acme/ops")
    assert job["permissions"] == {"contents": "write", "id-token": "write"}
    env, context = job["steps"][-1]["env"], {"github": {"token": "own"}}
    assert [fill(env[name], context) for name in ("GH_TOKEN", "UV_PUBLISH_TOKEN")] == ["own", ""]


@pytest.fixture
def publishing(project, tmp_path):
    entry = {"to": (tmp_path / "published").as_uri(), "branches": ["main"]}
    project.configure(publish=[entry]).write(workflow_files("wheelgrid.toml", "main", None)).commit()
    return project


def test_a_push_goes_from_job_to_job_and_publishes_every_cell(docker_project, publishing, tmp_path):
    publishing.configure(matrix={"python": [PYTHON, OTHER_PYTHON]}).commit()
    github = GitHub(publishing, "push", secrets=SECRETS)
    github.run("wheelgrid-push.yml")
    assert github.results == dict.fromkeys(("lock", "build", "test", "passed", "cells", "publish"), "success"), (
        github.log
    )
    assert len(list(tmp_path.glob("published/tiny/*.whl"))) == 2
    assert github.given_secrets == {"publish"}


@pytest.mark.own_objects
def test_a_push_with_a_failed_cell_fills_only_the_cache_of_objects(publishing, tmp_path):
    # The entry alone would let the other cell through.
    entry = publishing.tables["publish"][0] | {"when": {"flavor": "good"}}
    broken = {"when": {"flavor": "bad"}, "test": {"before": ["exit 1"]}}
    publishing.configure(matrix={"flavor": ["good", "bad"]}, override=[broken], publish=[entry])
    publishing.configure(cache={"url": (tmp_path / "cache").as_uri()}).commit()
    github = GitHub(publishing, "push")
    github.run("wheelgrid-push.yml")
    assert (github.results["passed"], github.results["publish"]) == ("failure", "success"), github.log
    assert [path.name for path in tmp_path.glob("cache/*")] == ["objects"] and not (tmp_path / "published").exists()


@pytest.mark.shared_wheel
def test_a_push_that_the_matrix_does_not_publish_is_green(publishing, tmp_path):
    github = GitHub(publishing, "push", "refs/tags/v1")
    github.run("wheelgrid-push.yml")
    assert (github.results["passed"], github.results["publish"]) == ("success", "skipped"), github.log
    assert not (tmp_path / "published").exists()


@pytest.mark.shared_wheel
def test_a_pull_request_is_green_only_if_its_tests_ran_and_passed(publishing, tmp_path):
    def results():
        github = GitHub(publishing, "pull_request", "refs/pull/1/merge", SECRETS)
        github.run("wheelgrid-pr.yml")
        assert not github.given_secrets
        return [github.results[name] for name in ("lock", "build", "test", "passed")]

    assert results() == ["success"] * 4
    publishing.edit("tests/test_answer.py", "42", "43").commit()
    assert results() == ["success", "success", "failure", "failure"]
    publishing.configure(framework={"version": ">=9"}).commit()
    assert results() == ["failure", "skipped", "skipped", "failure"]
    assert not (tmp_path / "published").exists()


@pytest.mark.shared_wheel
def test_the_scheduled_workflow_keeps_its_night_and_uploads_no_wheel(publishing, tmp_path):
    github = GitHub(publishing, "schedule")
    github.run("wheelgrid-nightly.yml")
    assert github.results == {"nightly": "success"}, github.log
    summary = json.loads((github.artifacts / "night/run.json").read_text())
    assert (summary["event"], summary["status"]) == ("schedule", "passed")
    assert not (tmp_path / "published").exists()


@pytest.mark.shared_wheel
def test_the_gitlab_example_publishes_a_push(project, tmp_path):
    example = re.search(r"(?s)```yaml\n(.*?)```", (REPOSITORY / "docs/how-to/ci.md").read_text())[1]
    (tmp_path / "gitlab.yml").write_text(example)
    pipeline = read_yaml(tmp_path / "gitlab.yml")
    commit = project.configure(publish=[{"to": (tmp_path / "published").as_uri(), "branches": ["main"]}]).commit()
    env = {"CI_PIPELINE_SOURCE": "push", "CI_COMMIT_BRANCH": "main", "CI_COMMIT_SHA": commit}
    handed_on = None
    for stage in pipeline["stages"]:
        job = project.clone(stage)
        folder = job.root / pipeline["variables"]["WHEELGRID_RUN"]
        if handed_on:
            subprocess.run(["cp", "-r", handed_on, folder], check=True)
        job.wheelgrid(*pipeline[stage]["script"].split()[1:], folder=None, env=env | pipeline["variables"])
        handed_on = folder
    assert len(list(tmp_path.glob("published/tiny/*.whl"))) == 1
