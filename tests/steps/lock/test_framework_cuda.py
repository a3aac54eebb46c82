"""The lock names a framework that is built for another CUDA major than its cell."""

import pytest
from support.planning import ONE_CELL, plan_of
from support.wheels import make_framework

from wheelgrid.model.wheelfile import Metadata
from wheelgrid.steps.lock.framework_cuda import cuda_misfit


@pytest.mark.parametrize(
    ("version", "requirement", "named"),
    [
        ("2.9.0", 'nvidia-cuda-runtime-cu12==12.8.90; platform_system == "Linux"', True),
        ("2.11.0", "cuda-toolkit[cublas,cudart]==12.9.1", True),
        ("2.9.0+cu129", "sympy", True),
        ("2.9.0+cu130", "sympy", False),
        ("2.11.0", "cuda-toolkit[cublas,cudart]==13.0.2", False),
        ("2.9.0", "nvidia-cuda-runtime==13.0.48", False),
        ("0.6.0", 'nvidia-cuda-runtime-cu12>=12.1; extra == "cuda12"', False),
    ],
)
def test_the_label_or_the_required_runtime_tells(tmp_path, version, requirement, named):
    (cell,) = plan_of(tmp_path, ONE_CELL).cells
    assert bool(cuda_misfit(Metadata("torch", version, (requirement,)), cell)) == named


def test_lock_says_it_unless_it_is_waived(cuda_project, index):
    make_framework(index.folder, "2.0", requires=['nvidia-cuda-runtime-cu12; sys_platform == "win32"'])
    note = "tinyfw 2.0 is built for CUDA 12, but is locked for cu130 cells"
    assert note in cuda_project.wheelgrid("lock").text
    assert note not in cuda_project.configure(audit={"waive": ["framework-cuda"]}).wheelgrid("lock").text
