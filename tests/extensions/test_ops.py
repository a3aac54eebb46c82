"""ops/ against real Paddle, with real nvcc, in real Docker."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.bos_server import BosServer
from support.paddle import COMMIT, NIGHTLY, add_nightly, cache_without_wheels
from support.project import PUSH, REPOSITORY, git
from support.s3_server import S3Server, seaweedfs
from support.wheels import sha256
from uv import find_uv_bin

CELL = "cu130-py312-x86_64"


@pytest.fixture
def ops(blank, engine):
    for name in ("ops", "matrices"):
        shutil.copytree(REPOSITORY / name, blank.root / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    git(blank.root, "init", "-q", "-b", "main")
    blank.commit()
    blank.runtime = "docker"
    del blank.runner["index"]
    return blank


def test_the_default_matrix_builds_and_tests_a_cell_and_names_a_compile_error(ops, cuda_home, tmp_path):
    result = ops.wheelgrid("run", "-m", "matrices/ops.toml", "--cell", CELL)
    record = result.record()
    assert (record["status"], record["runtime"], record["suites_not_run"]) == ("passed", "docker", ["gpu"])
    assert (record["framework"]["name"], record["framework"]["version"]) == ("paddlepaddle", "3.3.1")
    assert record["tests"]["passed"] > 50
    assert [(f["code"], f["severity"]) for f in record["audit"]["findings"]] == [("framework-cuda", "waived")]
    assert "kernels were compiled and audited, but not run" in result.out
    with zipfile.ZipFile(result.wheel()) as wheel:
        library = wheel.extract("wheelgrid_ops/libwheelgrid_ops.so", tmp_path)
    listing = subprocess.check_output([cuda_home("cu130") / "bin/cuobjdump", "-lelf", library], text=True)
    assert set(re.findall(r"sm_\d+", listing)) == {"sm_80", "sm_90"}

    # Paddle's builder swallows this error, says "is compiled", and dies at the link.
    kernel = ops.root / "ops/csrc/swiglu.cu"
    kernel.write_text("int broken = no_such_name;\n" + kernel.read_text())
    locked = ("--lock", result.folder / "lock.json")
    failed = ops.wheelgrid("build", "-m", "matrices/ops.toml", "--cell", CELL, *locked, code=1)
    assert re.match(r"ops/csrc/swiglu\.cu[:(]1\b.*no_such_name", failed.cause())
    assert "swiglu.cu.o is compiled" in failed.log("build")


def test_a_push_against_a_nightly_publishes_a_wheel_that_pip_and_uv_install(ops, index, machine, tool, tmp_path):
    version = f"{NIGHTLY}+{COMMIT}"
    nightly = add_nightly(machine, index.folder / "cu130", version)
    matrix = (ops.root / "matrices/ops-nightly.toml").read_text()
    matrix = matrix.replace("https://www.paddlepaddle.org.cn/packages/nightly/", index.url)
    with BosServer() as bos, seaweedfs(tool("weed"), tmp_path / "s3") as port, S3Server(port) as s3:
        matrix += f'\n[event.push]\ncells = ["{CELL}"]\n[[override]]\nwhen = {{}}\ntest.suites.gpu.enabled = false\n'
        for scheme, server in (("bos", bos), ("s3", s3)):
            matrix += f'[[publish]]\nto = "{scheme}://wheels/{{cuda}}/"\nbranches = ["main"]\n'
            matrix += f'endpoint = "{server.endpoint}"\n'
        ops.write({"wheelgrid.toml": matrix}).commit()
        result = ops.wheelgrid("run", *PUSH, env=bos.keys | s3.keys | cache_without_wheels(tmp_path / "cache", machine))
        record = result.record()
        assert (record["status"], record["framework"]["sha256"]) == ("passed", sha256(nightly))
        assert record["wheel"]["name"].startswith("wheelgrid_ops-0.1.0+cu130.paddle3.5.0.dev20260701.93ecba8-cp312")
        pip = [sys.executable, "-m", "pip", "--isolated", "install", "--platform=linux_x86_64", "--only-binary=:all:"]
        uv = [find_uv_bin(), "pip", "install", "--no-config", "--no-cache", f"--python={sys.executable}"]
        for number, (installer, server) in enumerate((i, s) for i in (pip, uv) for s in (bos, s3)):
            target = tmp_path / f"installed-{number}"
            options = [
                "--no-deps",
                "--python-version=3.12",
                f"--target={target}",
                f"--index-url={server.url('cu130/')}",
            ]
            subprocess.run([*installer, *options, "wheelgrid-ops"], check=True, capture_output=True)
            (metadata,) = target.glob("*.dist-info/METADATA")
            assert f"Requires-Dist: paddlepaddle-gpu=={version}\n" in metadata.read_text()
