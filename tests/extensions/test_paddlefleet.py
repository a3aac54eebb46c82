"""matrices/paddlefleet_ops.toml, on a look-alike project with stand-ins for Paddle, its images and BOS."""

import io
import re
import subprocess
import zipfile
from collections import Counter

import pytest
from support.bos_server import BUCKET, BosServer
from support.project import CUDA_CELL, PROJECTS, PYTHON, REPOSITORY, Project, git
from support.wheels import make_wheel

from wheelgrid.environment.images.make import default_image
from wheelgrid.environment.images.recipe import default_recipe
from wheelgrid.model.axes import python_tag
from wheelgrid.model.config.runner import read_runner

MATRIX = REPOSITORY / "matrices" / "paddlefleet_ops.toml"
PUSH = ("--event", "push", "--ref", "refs/heads/develop")
PADDLES = {"release": "3.4.0.post20260626+aaaaaaa", "develop": "3.5.0.dev20260701"}
LAUNCHER = """\
import os, subprocess, sys

command = sys.argv[sys.argv.index("--gpus") + 2 :]
ranks = [subprocess.Popen(command, env={**os.environ, "PADDLE_TRAINER_ID": rank}) for rank in "01"]
sys.exit(max([rank.wait() for rank in ranks]))
"""
DOCKERFILE = """\
FROM {base}
RUN mkdir /opt/_internal && mv /opt/python/{tag}-{tag} /opt/_internal/cpython-{python}.0 \\
 && rm -rf /opt/python /etc/gitconfig /usr/bin/ccache /usr/lib/ccache
"""


@pytest.fixture
def fleet(blank):
    factor = Project(blank.root.with_name("factor"), {}, {}).write({"factor.h": "#define FACTOR 3\n"})
    git(factor.root, "init", "-q")
    factor.commit()
    blank.copy_from(PROJECTS / "fleet")
    git(blank.root, "submodule", "add", "-q", factor.root, "packages/paddlefleet_ops/third_party/factor")
    blank.commit()
    return blank


@pytest.fixture(scope="session")
def strangers_image(engine, machine):
    base = default_image(engine, machine, default_recipe("x86_64", "cu130"))
    dockerfile = DOCKERFILE.format(base=base, python=PYTHON, tag=python_tag(PYTHON))
    tag = f"wheelgrid-test-fleet:{base[-12:]}"
    engine.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=tag, network_mode="none", rm=True)
    return tag


def planned(fleet, *arguments):
    elsewhere = fleet.at(fleet.root.parent / "factor")
    return elsewhere.wheelgrid("plan", "--json", "-m", MATRIX, "--source", fleet.root, *arguments).json


def test_a_push_has_26_cells_each_with_its_image_paddle_and_nvshmem(fleet):
    plan = planned(fleet, *PUSH)
    cells = {cell["id"]: cell["settings"] for cell in plan["cells"]}
    assert Counter(cell["arch"] for cell in cells.values()) == {"x86_64": 24, "aarch64": 2}
    for cell in cells.values():
        build, digits = cell["build"], cell["cuda"][2:]
        (nvshmem,) = (text.partition(">")[0] for text in build["requires"] if "nvshmem" in text)
        if cell["arch"] == "x86_64":
            assert f"paddle_manylinux_devel:cuda{digits[:2]}.{digits[2]}-" in build["image"]
            assert nvshmem == f"paddle-nvidia-nvshmem-cu{digits[:2]}"
        else:
            assert build["image"].endswith(f"paddle:cuda{digits}-dev-arm-py312")
            assert (nvshmem, build["python"]) == ("nvidia-nvshmem-cu13", None)
        assert cell["framework"]["version"].startswith("==") == (cell["flavor"] == "release")
        assert build["gpu-archs"] == ["8.0", "9.0", "10.0", "10.3"]
    assert [len(publication["to"]) for publication in plan["publications"]] == [14, 14, 26]


def test_a_pull_request_has_one_cell_and_tests_only_what_changed(fleet):
    base = git(fleet.root, "rev-parse", "HEAD")
    fleet.write({"README.md": "Words.\n"}).commit()
    (cell,) = planned(fleet, "--event", "pr", "--base", base)["cells"]
    assert cell["id"] == "cu129-py312-x86_64-release"
    assert cell["settings"]["build"]["gpu-archs"] == ["8.0", "9.0"]
    assert sorted(cell["suites_left_out"]) == ["multi-card", "single-card"]
    fleet.edit("packages/paddlefleet_ops/src/paddlefleet_ops/_extensions/scale.cu", "<<<1", "<<<2").commit()
    assert not planned(fleet, "--event", "pr", "--base", base)["cells"][0]["suites_left_out"]


@pytest.mark.parametrize(("ref", "version"), [("refs/tags/v1.2.0", "1.2.0"), ("refs/heads/release/1.2", "")])
def test_only_a_pushed_tag_gives_the_version(fleet, ref, version):
    build = planned(fleet, "--event", "push", "--ref", ref)["cells"][0]["settings"]["build"]
    script = f'uv() {{ printf %s "$PADDLEFLEET_VERSION"; }}\n{build["command"]}'
    assert subprocess.check_output(["/bin/sh", "-ec", script], env=build["env"], text=True) == version


def test_the_example_runner_file_is_valid_with_every_line_switched_on(tmp_path):
    example = REPOSITORY / "matrices" / "runner.example.toml"
    assert read_runner(example).shm_size == 32 << 30
    (whole := tmp_path / "runner.toml").write_text(re.sub(r"(?m)^# (?=[a-z-]+ = )", "", example.read_text()))
    assert len(read_runner(whole).gpus) == 8


def test_init_finds_the_member_of_the_workspace(fleet):
    found = fleet.wheelgrid("init", "--json").json["found"]
    assert (found["package"], found["framework"]) == ("packages/paddlefleet_ops", "paddlepaddle")


def fill_with_stand_ins(folder):
    for version in PADDLES.values():
        files = {
            "paddle/__init__.py": f"__version__ = {version!r}\n",
            "paddle/distributed/__init__.py": "",
            "paddle/distributed/launch.py": LAUNCHER,
        }
        make_wheel(folder, "paddlepaddle-gpu", version, files)
    empty = {"ninja": "1.11.1.1", "pybind11": "2.13", "paddle-nvidia-nvshmem-cu13": "3.4"}
    empty |= dict.fromkeys(("patchelf", "colorlog", "matplotlib", "parameterized", "wrapt"), "1")
    for name, version in empty.items():
        make_wheel(folder, name, version, {})


def local_matrix(path, image, index, bos):
    """The real file, with its two buckets as folders of the stand-in's one."""
    text = re.sub(r"(?m)^\[\[publish]]$", rf'\g<0>\nendpoint = "{bos.endpoint}"', MATRIX.read_text())
    overrides = f"""
        [event.push]
        cells = ["{CUDA_CELL}-*"]

        [[override]]
        when = {{}}
        package.indexes = ["{index.url}"]
        framework.index = "{index.url}"
        build.image = "{image}"
        test.image = "{image}"
        test.gpus = 0
        test.suites.multi-card.gpus = 0
    """
    path.write_text(text.replace("bos://", f"bos://{BUCKET}/") + overrides)
    return path


def test_the_look_alike_is_built_tested_and_published_in_both_layouts(fleet, strangers_image, index, tmp_path):
    fleet.runtime = "docker"
    fill_with_stand_ins(index.folder)
    commit = git(fleet.root, "rev-parse", "HEAD")
    with BosServer() as bos:
        options = ("-m", local_matrix(tmp_path / "matrix.toml", strangers_image, index, bos), *PUSH)
        built = fleet.wheelgrid("build", *options)
        tested = fleet.wheelgrid("test", *options, folder=built.folder)
        assert not bos.requests
        fleet.wheelgrid("publish", *options, folder=built.folder, env=bos.keys)

    assert git(fleet.root, "status", "--porcelain", "--ignored") == ""
    for flavor, paddle in PADDLES.items():
        record, wheel = tested.record(f"{CUDA_CELL}-{flavor}"), tested.wheel(f"{CUDA_CELL}-{flavor}")
        assert (record["status"], record["framework"]["version"]) == ("passed", paddle)
        assert {name: suite["tests"]["passed"] for name, suite in record["suites"].items()} == {
            "single-card": 2,
            "multi-card": 1,
        }
        assert re.match(rf"paddlefleet_ops-0\.1\.dev[0-9]{{8}}\+0*{commit[:8].lstrip('0')}-", wheel.name)
        with zipfile.ZipFile(wheel) as archive:
            written = archive.read("paddlefleet_ops/version.py").decode()
        assert git(tmp_path / "factor", "rev-parse", "HEAD") in written
        by_branch = "paddle-github-action/PaddleFleet/develop"
        assert bos.objects[f"{by_branch}/{commit}/cu130/paddle-{flavor}/{wheel.name}"].data == wheel.read_bytes()
        assert commit.encode() in bos.objects[f"{by_branch}/latest/cu130/paddle-{flavor}/index.html"].data
        # The two flavors share a file name, and only one of them belongs in the index.
        in_index = bos.objects[f"paddle-whl/nightly/cu130/paddlefleet-ops/{wheel.name}"].data
        assert (in_index == wheel.read_bytes()) == (flavor == "release")
    assert not [key for key in bos.objects if key.startswith("paddle-whl/stable/")]
