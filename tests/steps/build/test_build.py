import json
import re
import subprocess
import zipfile

import pytest
from support.project import CELL, git
from support.wheels import make_framework, make_wheel, sha256

KEYS = {"BOS_ACCESS_KEY_ID": "bos-id-0123456789", "AWS_SECRET_ACCESS_KEY": "aws-secret-0123456789"}


def test_a_cell_is_built_audited_tested_and_recorded(project, index):
    project = project.clone("chéck out")
    project.write({"dist/tiny-9.0-py3-none-any.whl": "stale"})
    result = project.wheelgrid("run", "--json")
    record = result.record(CELL)
    assert result.read("run.json") == {
        "format": 1,
        "event": "local",
        "commit": git(project.root, "rev-parse", "HEAD"),
        "status": "passed",
        "cells": [{"id": CELL, "status": "passed"}],
    }
    assert (record["status"], record["step"], record["cause"], record["suites_not_run"]) == ("passed", "test", None, [])
    assert record["tests"] == {"passed": 1, "failed": 0, "skipped": 0, "flaky": 0}
    assert record["lock_sha256"] == sha256(result.folder / "lock.json")
    assert record["framework"]["sha256"] == sha256(next(index.folder.glob("*.whl")))
    assert record["wheel"]["name"].startswith("tiny-1.0-cp3")
    assert record["wheel"]["sha256"] == sha256(result.wheel())
    assert result.json["cells"] == [record]
    assert {"build.log", "audit.log", "test.log", "junit.xml"} <= {
        path.name for path in result.wheel().parent.iterdir()
    }
    assert git(project.root, "status", "--short", "--ignored") == "!! dist/"
    assert str(result.folder) not in json.dumps(record)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("touch a-1-py3-none-any.whl", "The build ended well, but left no wheel."),
        ("touch {out}/a-1-py3-none-any.whl {out}/b-1-py3-none-any.whl", "The build left 2 wheels"),
        ("echo junk > {out}/a-1-py3-none-any.whl", "The build made a damaged a-1-py3-none-any.whl"),
        ("no-such-tool | cat; python setup.py bdist_wheel -d {out}", "no-such-tool"),
    ],
)
def test_exactly_one_whole_wheel_must_come_out(project, command, cause):
    result = project.configure(build={"command": command}).wheelgrid("run", code=1)
    assert cause in result.cause()
    assert (result.record()["step"], result.record()["wheel"]) == ("build", None)


def test_the_cause_is_the_first_real_error_however_far_from_the_end(project):
    project.edit("csrc/core.c", "+ OFFSET", "+ no_such_name")
    noisy = "python setup.py bdist_wheel -d {out} || { seq -f 'note: line %g' 5000; exit 1; }"
    result = project.configure(build={"command": noisy}).wheelgrid("run", code=1)
    assert re.match(r"csrc/core\.c:5:\d+: error: .no_such_name. undeclared", result.cause())
    assert f"log:    {result.record_file().with_name('build.log')}" in result.out
    assert f"replay: wheelgrid repro {result.record_file()}" in result.out
    assert "note: line" not in result.text


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("pip install --no-index --find-links other tinyfw==2.0", "tinyfw==2.0"),
        ("PIP_CONSTRAINT= pip install --no-index --find-links other tinyfw==2.0", "was replaced during"),
        ("pip install --no-index --force-reinstall other/tinyfw-1.0-*.whl", "was changed during"),
        ("echo >> $(python -c 'import tinyfw; print(tinyfw.get_include())')/tinyfw.h", "tinyfw/include/tinyfw.h"),
    ],
    ids=["constrained", "replaced", "same version", "edited"],
)
def test_a_later_install_cannot_replace_the_locked_framework(project, before, cause):
    for version in ("1.0", "2.0"):
        make_framework(project.root / "other", version, header="#define TINYFW_ANSWER 7\n")
    assert cause in project.configure(build={"before": [before]}).wheelgrid("run", code=1).cause()
    if "echo" in before:
        project.configure(build={"before": []}).wheelgrid("run")


@pytest.mark.parametrize("command", ["pip wheel --no-deps -w {out} .", "uv build --wheel -o {out}"])
def test_a_front_end_that_would_isolate_the_build_sees_the_locked_framework(project, command):
    assert project.configure(build={"command": command}).wheelgrid("run").record()["status"] == "passed"


def test_the_wheels_own_dependencies_are_resolved_after_the_build_and_recorded(project, tmp_path):
    make_wheel(tmp_path / "more", "late", "1.0", {"late.py": ""})
    project.edit("pyproject.toml", 'dependencies = ["tinyfw"]', 'dynamic = ["dependencies"]')
    project.edit("setup.py", "setup(", "setup(install_requires=['tinyfw', 'late'], ")
    project.edit("tiny/__init__.py", "from tiny", "import late\nfrom tiny")
    result = project.configure(package={"indexes": [str(tmp_path / "more")]}).wheelgrid("run")
    assert [pin["name"] for pin in result.record()["dependencies"]["default"]] == ["late"]


@pytest.mark.parametrize("kind", ["project", "docker_project"])
def test_builds_and_tests_get_an_allow_list_of_variables_and_never_a_key(request, kind):
    project = request.getfixturevalue(kind)
    project.runner |= {"pass-env": ["MINE_*", "*_KEY*"], "env": {"SET": "by runner"}, "jobs": 1}
    project.configure(build={"before": ["env"], "env": {"PATH": "/extra:$PATH"}}, test={"before": ["env"]})
    result = project.wheelgrid("run", env={**KEYS, "MINE_A": "passed", "MINE_TOKEN": "hidden-value", "OTHER": "no"})
    for step in ("build", "test"):
        variables = dict(re.findall(r"(?m)^(\w+)=(.*)$", result.log(step)))
        assert (variables["MINE_A"], variables["SET"], variables["MINE_TOKEN"]) == ("passed", "by runner", "***")
        assert not variables.keys() & {*KEYS, "OTHER", "WHEELGRID_CACHE"}
    assert re.search(r"(?m)^PATH=.*/env/bin:/extra:/", result.log("build"))
    assert "\nMAX_JOBS=1\n" in result.log("build")


def test_the_matrixs_variables_can_name_others_and_lead_to_the_wrapped_toolkit(cuda_project):
    env = {"CUDAHOME": "$CUDA_HOME", "NVCC": "${CUDAHOME}/bin/nvcc", "RUNPATH": "$ORIGIN/lib"}
    cuda_project.runner["env"] = {"PRICE": "5$HOME"}
    check = '[ "$NVCC" = "$(command -v nvcc)" ]; ls $CUDAHOME/include/cuda.h; echo "kept: $RUNPATH $PRICE"'
    result = cuda_project.configure(build={"env": env, "before": [check]}).wheelgrid("build")
    assert "kept: $ORIGIN/lib 5$HOME" in result.log("build")


def test_the_asked_for_architectures_reach_an_nvcc_that_was_given_none(cuda_project, cuda_home, tmp_path):
    result = cuda_project.configure(build={"gpu-archs": ["8.0", "9.0a", "9.0+PTX"]}).wheelgrid("run")
    with zipfile.ZipFile(result.wheel()) as wheel:
        library = wheel.extract(next(name for name in wheel.namelist() if name.endswith(".so")), tmp_path)
    listing = subprocess.check_output([cuda_home("cu130") / "bin/cuobjdump", "-lelf", "-lptx", library], text=True)
    assert set(re.findall(r"sm_\w+\.\w+", listing)) == {"sm_80.cubin", "sm_90.cubin", "sm_90a.cubin", "sm_90.ptx"}
    assert "The CUDA kernels were compiled and audited, but not run on a GPU" in result.out


def test_a_wheel_that_fails_its_audit_is_not_tested_unless_the_finding_is_waived(cuda_project):
    cuda_project.edit("setup.py", '"-c",', '"-gencode=arch=compute_90,code=sm_90", "-c",')
    result = cuda_project.wheelgrid("run", code=1)
    record = result.record()
    assert (record["step"], record["suites"]) == ("audit", {})
    assert "sm_90" in record["cause"]
    assert "sm_80" in cuda_project.wheelgrid("audit", result.wheel(), "--gpu-archs", "sm_80", code=1).out
    assert cuda_project.wheelgrid("audit", result.wheel(), "--gpu-archs=9.0", "--cuda=13.0", "--json").json["passed"]
    cuda_project.configure(audit={"waive": [record["audit"]["findings"][0]["code"]]}).wheelgrid("run")


def test_jobs_are_bounded_by_memory_and_halved_once_after_a_kill(pure_project):
    project = pure_project
    project.runner |= {"jobs": 16, "memory": "16g"}
    killed = 'echo "jobs: $MAX_JOBS"; [ "$MAX_JOBS" -le {} ] || sh -c \'kill -9 $$\''
    result = project.configure(build={"before": [killed.replace("{}", "2")]}).wheelgrid("build")
    assert re.findall(r"(?m)^jobs: (\d+)", result.log("build")) == ["4", "2"]
    result = project.configure(build={"before": [killed.replace("{}", "1")]}).wheelgrid("build", code=3)
    assert "memory" in result.cause()


def test_only_the_machines_faults_are_retried(project, tmp_path):
    project.runner["retries"] = 1
    tries = tmp_path / "tries"
    for fault, code, count in (("cp setup.py /dev/full", 3, 2), ("false", 1, 1)):
        project.configure(build={"before": [f"echo >> {tries}; {fault}"]}).wheelgrid("build", code=code)
        assert len(tries.read_text()) == count
        tries.unlink()


def test_a_cache_in_a_path_with_spaces_and_accents_works(cuda_project, tmp_path):
    cuda_project.wheelgrid("run", env={"WHEELGRID_CACHE": str(tmp_path / "mön cache")}, folder=tmp_path / "mön run")
    assert list(tmp_path.glob("mön cache/open/wheels/*/*.whl"))
    # The cache was empty, so this run has byte-compiled what the framework, a build and pytest import, early or late.
    for package, module in (("tinyfw", "__init__"), ("setuptools/command", "bdist_wheel"), ("_pytest", "junitxml")):
        assert list(tmp_path.glob(f"mön cache/open/unpacked/*/site/{package}/__pycache__/{module}.*.pyc"))


def test_a_build_that_hangs_is_stopped_and_what_was_running_is_named(project):
    result = project.configure(build={"before": ["true; sleep 86400 || sleep 86401"], "timeout": 2}).wheelgrid(
        "build", code=1
    )
    assert result.cause().startswith("The build was stopped after 2 s. Still running: sleep 86400\n")
    assert "build.timeout" in result.cause()
