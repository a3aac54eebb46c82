"""A release, from a tag's push to `pip install`, for two real PyTorch versions. `nox -s release` runs it.

The tests are the stages of one release, in order. The cache keeps one cell's packages at a time, about 8 GB, since
the four together would take three times that.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from extensions.test_repair import on_glibc_2_28
from steps.build.test_sbom import parts_of
from steps.publish.services import GITHUB_TOKEN, INDEX_TOKEN, GitHubServer, IndexFront, pip_install, pypiserver
from support.project import PROJECTS, Project, git

from wheelgrid.base.files import remove
from wheelgrid.environment.venv import unpack

CELLS = {
    f"cu130-py{python.replace('.', '')}-x86_64-fw{torch}": (python, torch)
    for torch in ("2.14", "2.13")
    for python in ("3.14", "3.12")
}
KEYS = {"UV_PUBLISH_TOKEN": INDEX_TOKEN, "GH_TOKEN": GITHUB_TOKEN}
TAG_PUSH = {"GITHUB_EVENT_NAME": "push", "GITHUB_REF": "refs/tags/v1.0"}
PULL_REQUEST = {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_REF": "refs/pull/1/merge"}
USE = """\
import ctypes, scale, torch
scale.double(x := torch.ones(1))
print(ctypes.cast(ctypes.CDLL(None).gnu_get_libc_version, ctypes.CFUNCTYPE(ctypes.c_char_p))().decode(), x.item())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory, engine):
    home = tmp_path_factory.mktemp("release")
    # A cache that is kept saves the next run some downloads.
    cache = Path(os.environ.get("RELEASE_TEST_CACHE", home / "cache"))
    with pypiserver(home / "server") as url, IndexFront(url) as index, GitHubServer() as github:
        env = {"WHEELGRID_CACHE": str(cache), "WHEELGRID_HISTORY": str(home / "history"), **KEYS}
        project = Project(home / "checkout", env, {"base-image": "", "retries": 0, "gpus": []})
        project.runtime = "docker"
        project.copy_from(PROJECTS / "torch_scale").configure(
            matrix={"cuda": "cu130", "python": ["3.12", "3.14"], "framework": ["2.13", "2.14"]},
            package={"local-version": "{cuda}.torch{framework}", "pin-framework": True},
            framework={"package": "torch"},
            build={"requires": ["setuptools", "ninja"], "gpu-archs": ["8.0"], "repair": True, "sbom": True},
            test={"paths": "tests", "gpus": 0},
            publish=[
                {"to": f"pypi+{index.url}/", "tags": ["v*"]},
                {"to": "github://acme/ops", "endpoint": f"{github.url}/api", "tags": ["v*"]},
            ],
        )
        project.commit()
        git(project.root, "tag", "v1.0")
        lock = project.wheelgrid("lock", env=TAG_PUSH, folder=home / "run").read("lock.json")
        servers = {"index": index, "simple": f"{url}simple/", "github": github}
        yield SimpleNamespace(project=project, home=home, cache=cache, lock=lock, wheels={}, **servers)
    remove(home / "cache")


@pytest.fixture(params=CELLS)
def cell(request, release):
    needed = str(release.lock["cells"][request.param])
    remove(release.cache / "push/unpacked")
    for download in release.cache.glob("push/downloads/*"):
        if download.name not in needed:
            remove(download)
    return request.param


def test_a_cell_is_built_repaired_and_tested_and_runs_on_glibc_2_28(release, machine, cell):
    (python, torch), home, project = CELLS[cell], release.home, release.project
    project.wheelgrid("build", "--cell", cell, env=TAG_PUSH, folder=home / "run")
    result = project.wheelgrid("test", "--cell", cell, env=TAG_PUSH, folder=home / "run")
    record, wheel = result.record(cell), result.wheel(cell)
    assert (record["status"], record["tests"]["passed"], record["audit"]["findings"]) == ("passed", 2, [])
    assert record["framework"]["version"].startswith(f"{torch}.") and record["framework"]["cuda"] == "13.0"
    abi = f"cp{python.replace('.', '')}"
    assert wheel.name == f"scale-1.0+cu130.torch{torch}-{abi}-{abi}-manylinux_2_28_x86_64.whl"
    parts = parts_of(wheel)
    assert parts["framework"]["torch"]["version"] == record["framework"]["version"] and "bundled" not in parts
    assert parts["compiler"].keys() == {"gxx_impl_linux-64", "sysroot_linux-64"}
    release.wheels[cell] = wheel

    unpack(wheel, home / "old")
    for site in release.cache.glob("push/unpacked/*/site"):
        shutil.copytree(site, home / "old/site", dirs_exist_ok=True, copy_function=os.link)
    ran = on_glibc_2_28(machine, python, home / "old/site", USE)
    remove(home / "old")
    assert ran.stdout == "2.28 2.0\n", ran.stderr
    # Its overall tag is linux_x86_64, as for any wheel that leaves a library to its requirements.
    shown = json.loads(subprocess.check_output([sys.executable, "-m", "auditwheel", "show", "--json", wheel]))
    assert "manylinux_2_17_x86_64" <= shown["sym_tag"] <= "manylinux_2_28_x86_64"
    assert all(name.startswith(("libtorch", "libc10", "libcudart")) for name in shown["external_libs"])


def test_a_pull_request_reaches_neither_even_with_the_keys(release):
    result = release.project.wheelgrid("run", "--cell", list(CELLS)[-1], env=PULL_REQUEST)
    assert result.record()["status"] == "passed" and "Only a push uploads" in result.out
    for folder in (result.folder, release.home / "run"):
        release.project.wheelgrid("publish", env=PULL_REQUEST, folder=folder, code=4)
    assert release.index.requests == release.github.requests == []


def test_the_tags_push_publishes_and_pip_gets_the_right_wheel_from_each(release):
    for written in (4 + 13, 0):
        answer = release.project.wheelgrid("publish", "--json", env=TAG_PUSH, folder=release.home / "run").json
        assert len(answer["written"]) == written
    sources = [("--index-url", release.simple), ("--no-index", "--find-links", release.github.page("v1.0"))]
    for cell, (python, torch) in CELLS.items():
        for source in sources:
            site, target = release.home / cell / source[0], ("--python-version", python)
            site.mkdir(parents=True)
            done = pip_install(site, *source, *target, f"scale==1.0+cu130.torch{torch}")
            assert done.returncode == 0, done.stderr
            (library,) = site.glob("scale/*.so")
            assert library.read_bytes() == zipfile.ZipFile(release.wheels[cell]).read(f"scale/{library.name}")
