"""Against a stand-in named torch: a version file, and the questions that set-up scripts ask of torch.cuda."""

import json

import pytest
from support.project import CUDA_CELL, PYTHON
from support.wheels import make_wheel

from wheelgrid.steps.audit.wheel import Expectation, audit_wheel

COMMIT = "0123456789abcdef0123456789abcdef01234567"
NO_GPU = """\
def is_available():
    return False


def get_device_capability():
    raise RuntimeError("No CUDA GPUs are available")


def as_the_framework_sees_it():
    return is_available()
"""
ASK_FOR_A_GPU = """\
import torch

assert torch.cuda.is_available() and not torch.cuda.as_the_framework_sees_it()
assert torch.cuda.get_device_capability() == (8, 0)
"""


def publish_torch(index, version, cuda):
    files = {
        "torch/__init__.py": "from torch import cuda, version\n",
        "torch/cuda/__init__.py": NO_GPU,
        "torch/version.py": f"cuda: str | None = '{cuda[2:4]}.{cuda[4]}'\ngit_version = '{COMMIT}'\n",
    }
    make_wheel(index.folder / cuda, "torch", f"{version}+{cuda}", files)


@pytest.fixture
def torch_project(cuda_project, index):
    publish_torch(index, "2.9.0", "cu130")
    cuda_project.edit("pyproject.toml", '"tinyfw"', '"torch"').edit("setup.py", "import tinyfw\n", "")
    cuda_project.edit("setup.py", ", tinyfw.get_include()", "")
    cuda_project.write({"include/tinyfw.h": "#define TINYFW_ANSWER 42\n", "tiny/__init__.py": "from ._native import *"})
    cuda_project.configure(framework={"package": "torch", "index": f"{index.url}{{cuda}}/"}).commit()
    return cuda_project


def test_each_cuda_gets_its_own_build_of_one_release(torch_project, index):
    publish_torch(index, "2.9.0", "cu129")
    publish_torch(index, "2.10.0", "cu130")
    torch_project.configure(matrix={"cuda": ["cu129", "cu130"], "python": [PYTHON]}).commit()
    cells = torch_project.wheelgrid("lock").read("lock.json")["cells"]
    assert sorted(cell["framework"]["version"] for cell in cells.values()) == ["2.9.0+cu129", "2.9.0+cu130"]
    assert "ninja" in [pin["name"] for pin in cells[CUDA_CELL]["build"]["packages"]]


def test_a_script_that_reads_the_variables_gets_them_and_the_truth(torch_project):
    report = (
        "import json, torch\n"
        "seen = os.environ['FORCE_CUDA'], os.environ['TORCH_CUDA_ARCH_LIST'], torch.cuda.is_available()\n"
        "print(json.dumps(seen))\n"
    )
    torch_project.edit("setup.py", "objects, link = [], []\n", f"{report}objects, link = [], []\n")
    result = torch_project.configure(build={"gpu-archs": ["8.0", "9.0+PTX"]}).wheelgrid("run")
    assert json.dumps(["1", "8.0;9.0+PTX", False]) in result.log("build")
    framework = result.record()["framework"]
    assert (framework["version"], framework["cuda"], framework["commit"]) == ("2.9.0+cu130", "13.0", COMMIT)


def test_a_script_that_looks_for_a_gpu_builds_every_architecture(torch_project):
    torch_project.edit("setup.py", "objects, link = [], []\n", f"{ASK_FOR_A_GPU}objects, link = [], []\n")
    torch_project.edit("setup.py", '"-c",', '"-gencode=arch=compute_80,code=sm_80", "-c",')
    result = torch_project.configure(build={"gpu-archs": ["10.0", "8.0"]}).wheelgrid("build")
    (targets,) = audit_wheel(result.wheel(), Expectation()).gpu_code.values()
    assert set(targets) == {"sm_80", "sm_100"}
    assert "is_available() is answered with True" in result.log("build")
