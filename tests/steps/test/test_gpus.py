"""No real GPU takes part: nvidia-smi is a script, and libcuda counts the entries of CUDA_VISIBLE_DEVICES."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support.project import PUSH, finish, wait_until
from support.wheels import make_wheel

from wheelgrid.machine.gpus import usable_gpus

DRIVER = """
#include <stdlib.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER_VERSION")); return 0; }
int cuDeviceGetCount(int *count) {
  const char *devices = getenv("CUDA_VISIBLE_DEVICES");
  for (*count = *devices != 0; *devices; devices++) *count += *devices == ',';
  return 0;
}
"""
# Fails if another process is using one of its GPUs.
HOLDS_GPUS = """
import os, pathlib, time

def test_holds():
    shared = pathlib.Path(os.environ["SHARED"])
    devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(devices) == int(os.environ.get("EXPECTED", 1))
    for device in devices:
        (shared / f"busy-{device}").mkdir()
        (shared / f"used-{device}").touch()
    time.sleep(float(os.environ.get("HOLD", 1)))
    for device in devices:
        (shared / f"busy-{device}").rmdir()
"""


@pytest.fixture
def gpu_host(tmp_path):
    """The variables of a host with three 8.0 GPUs and one 7.5."""
    rows = [f"{n}, GPU-{n}abc, Stand-in, {'7.5' if n == 3 else '8.0'}, 580.1" for n in range(4)]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "bin/libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{tmp_path}/bin"}


@pytest.fixture
def gpu_project(cuda_project, gpu_host, tmp_path):
    cuda_project.env |= gpu_host
    cuda_project.runner |= {"gpus": [1, 2], "gpu-locks": str(tmp_path / "leases")}
    cuda_project.runner["env"] = {"SHARED": str(tmp_path), "DRIVER_VERSION": "13000"}
    return cuda_project.write({"gpu/test_a.py": HOLDS_GPUS}).configure(test={"paths": ["gpu"], "gpus": 1})


def used(tmp_path):
    found = sorted(tmp_path.glob("used-*"))
    for path in found:
        path.unlink()
    return [path.name.removeprefix("used-") for path in found]


@pytest.mark.parametrize(
    ("visible", "allowed", "expected"),
    [(None, None, "0123"), ("2,0", None, "20"), ("GPU-1a,3", ("3", "0"), "3"), ("", None, ""), ("1,-1,2", None, "1")],
)
def test_only_gpus_that_the_variable_and_the_runner_file_allow_are_used(machine, gpu_host, visible, allowed, expected):
    environ = gpu_host | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    host = replace(machine, environ=environ, runner=machine.runner.changed(gpus=allowed))
    assert "".join(gpu.index for gpu in usable_gpus(host)) == expected


def test_each_worker_file_and_multi_card_suite_gets_gpus_of_its_own(gpu_project, tmp_path):
    gpu_project.write({f"gpu/test_{name}.py": HOLDS_GPUS for name in "bc"})
    launch = "for rank in 0 1; do RANK=$rank pytest {file} --junitxml={junit}; done; test {gpus} = 1,2"
    suites = {
        "xdist": {"workers": 4},
        "files": {"workers": 4, "isolate": "file"},
        "multi": {
            "gpus": 2,
            "env": {"EXPECTED": "2", "HOLD": "0"},
            "paths": ["gpu/test_a.py"],
            "isolate": "file",
            "command": launch,
        },
    }
    record = gpu_project.configure(test={"suites": suites}).wheelgrid("run").record()
    assert [(suite["tests"]["passed"], len(suite["gpus"])) for suite in record["suites"].values()] == [
        (3, 2),
        (3, 2),
        (1, 2),
    ]
    assert used(tmp_path) == ["1", "2"]


def test_two_runs_never_hold_one_gpu_and_a_killed_run_frees_its_own(gpu_project, tmp_path):
    gpu_project.runner["gpus"] = [2]
    folders = [gpu_project.wheelgrid("build").folder for _ in range(2)]
    gpu_project.runner["env"]["HOLD"] = "9999"
    holder = gpu_project.start("test", folder=folders[0])
    wait_until((tmp_path / "busy-2").exists)
    gpu_project.runner["env"]["HOLD"] = "0"
    waiter = gpu_project.start("test", folder=folders[1])
    wait_until(lambda: list(folders[1].glob("cells/*/test.log")))
    with pytest.raises(subprocess.TimeoutExpired):
        waiter.wait(5)
    (tmp_path / "busy-2").rmdir()
    holder.send_signal(signal.SIGKILL)
    finish(holder, -signal.SIGKILL)
    assert finish(waiter).record()["status"] == "passed"


def test_many_processes_that_want_different_numbers_of_gpus_never_share_one(gpu_host, tmp_path):
    script = """
import os, pathlib, random, sys, threading, time
from wheelgrid.model.config.runner import Runner
from wheelgrid.machine.gpus import lease
from wheelgrid.machine.gpus import usable_gpus
from wheelgrid.machine.host import Machine

rng, shared = random.Random(sys.argv[1]), pathlib.Path(sys.argv[2])
machine = Machine(os.environ, Runner().changed(gpu_locks=str(shared / "leases")), None, None, None, threading.Event())
gpus = usable_gpus(machine)
for _ in range(15):
    each = rng.randint(1, 3)
    with lease(machine, gpus, each, rng.randint(1, 2)) as groups:
        assert {len(group) for group in groups} == {each}
        marks = [shared / gpu.uuid for group in groups for gpu in group]
        [mark.mkdir() for mark in marks]
        time.sleep(0.01)
        [mark.rmdir() for mark in marks]
"""
    env = os.environ | gpu_host
    processes = [subprocess.Popen([sys.executable, "-c", script, str(seed), tmp_path], env=env) for seed in range(4)]
    assert [process.wait(120) for process in processes] == [0] * 4


def test_a_host_that_cannot_test_is_infrastructure_and_a_wheel_without_code_is_a_failure(gpu_project, tmp_path):
    folder = gpu_project.wheelgrid("build").folder

    def cause(code, env=None, **runner):
        before, gpu_project.runner = gpu_project.runner, gpu_project.runner | runner
        result = gpu_project.wheelgrid("test", folder=folder, code=code, env=env)
        gpu_project.runner = before
        assert result.record()["status"] == {1: "failed", 3: "error"}[code]
        return result.cause()

    assert cause(3, gpus=[]).startswith("The suite default needs 1 GPU, and this host has none")
    assert cause(3, env={"LD_LIBRARY_PATH": str(tmp_path)}).startswith("The NVIDIA driver's libcuda.so.1 cannot")
    gpu_project.runner["env"]["DRIVER_VERSION"] = "12080"
    assert cause(3).startswith("The driver supports CUDA 12, but the cell needs CUDA 13.")
    assert cause(1, gpus=[3]).startswith("The wheel has no code for the Stand-in (architecture 7.5); it holds sm_80.")
    assert used(tmp_path) == []


def test_a_cuda_framework_must_see_the_gpu(gpu_project, index):
    blind = "import types\ncuda = types.SimpleNamespace(device_count=lambda: 0)\n"
    files = {"torch/__init__.py": blind, "torch/version.py": "cuda = '13.0'\n"}
    make_wheel(index.folder, "torch", "2.0", files)
    gpu_project.configure(
        framework={"package": "torch"}, package={"indexes": [index.url]}, build={"requires": ["tinyfw"]}
    )
    assert (
        gpu_project.wheelgrid("run", code=3).cause().startswith("The driver shows the GPU, but torch does not see it.")
    )


def test_an_optional_suite_may_go_unrun_but_never_alone_and_never_on_a_push(project):
    project.configure(test={"suites": {"cpu": {}, "gpu": {"gpus": 1, "optional": True}}}).commit()
    result = project.wheelgrid("run")
    assert (result.record()["status"], result.record()["suites_not_run"]) == ("passed", ["gpu"])
    assert "Suite gpu was not run: needs 1 GPU" in result.out
    assert project.wheelgrid("run", *PUSH, code=3).record()["status"] == "error"
    project.configure(test={"suites": {"gpu": {"gpus": 1, "optional": True}}})
    assert project.wheelgrid("run", code=3).cause().startswith("No suite could run")


def test_an_engine_without_the_nvidia_toolkit_is_infrastructure(gpu_project, engine):
    if "nvidia" in engine.info()["Runtimes"]:
        pytest.skip("this engine has the toolkit")
    result = gpu_project.wheelgrid("run", "--runtime", "docker", code=3)
    assert result.cause().startswith("Docker cannot hand GPUs to a container.")
