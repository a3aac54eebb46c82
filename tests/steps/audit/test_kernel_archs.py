"""One library, whose source files were compiled for different architectures."""

import subprocess

import pytest
from steps.audit.helpers import codes, gencode, only

LIBRARY = "demo/libkernels.so"
ASKED = ("8.0", "9.0")
# Two of them have a kernel of the same name.
FILES = {
    "whole": ("static __global__ void step(int* v) { *v = 1; } void one() { step<<<1, 1>>>(0); }", ("sm_80", "sm_90")),
    "short": ("static __global__ void step(int* v) { *v = 2; } void two() { step<<<1, 1>>>(0); }", ("sm_80",)),
    "hopper": (
        "namespace fa { template <int N> __global__ void wgmma() {} } auto a = fa::wgmma<1>, b = fa::wgmma<2>;",
        ("sm_90a",),
    ),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory, cuda_home):
    folder, home = tmp_path_factory.mktemp("mixed"), cuda_home("cu130")
    for name, (source, targets) in FILES.items():
        (folder / f"{name}.cu").write_text(source)
        command = [home / "bin/nvcc", "-c", "-Xcompiler=-fPIC", *gencode(*targets), f"{name}.cu"]
        subprocess.run(command, cwd=folder, check=True)
    link = ["g++", "-shared", *folder.glob("*.o"), f"-L{home / 'lib64'}", "-lcudart_static", "-o", "lib.so"]
    subprocess.run(link, cwd=folder, check=True)
    return {LIBRARY: folder / "lib.so"}


def test_kernels_that_lack_an_architecture_get_one_warning(audit, library):
    result = audit(library, gpu_archs=ASKED)
    message = only(result, "kernel-arch-missing")
    assert result.errors == ()
    assert "2 kernels (fa::wgmma) with no sm_80, only sm_90a, so a launch on sm_80 fails" in message
    assert "1 kernel (step) with no sm_90, only sm_80" in message
    assert 'audit.kernel-archs: "fa::wgmma" = ["9.0a"]' in message
    # A run that names no architectures holds each kernel to its library's.
    assert only(audit(library, resolved=True), "kernel-arch-missing") == message


def test_once_some_are_declared_the_rest_are_errors(audit, library):
    (error,) = audit(library, gpu_archs=ASKED, kernel_archs={"wgmma": ("9.0a",)}).errors
    assert ("step" in error.message, "wgmma" in error.message) == (True, False)
    assert audit(library, gpu_archs=ASKED, kernel_archs={"fa::*": ("9.0a",), "step": ("8.0",)}).findings == ()
    # A declared kernel must have what it declares.
    assert audit(library, gpu_archs=ASKED, kernel_archs={"*": ("8.0",)}).errors


def test_a_glob_must_match_unless_its_architecture_was_not_built(audit, library):
    declared = {"wgmma": ("9.0a",), "step": ("8.0",), "tcgen*": ("10.0a",)}
    assert audit(library, gpu_archs=ASKED, kernel_archs=declared).findings == ()
    assert codes(audit(library, gpu_archs=ASKED, kernel_archs=declared | {"setp": ("8.0",)})) == [
        "kernel-archs-unmatched"
    ]


def test_what_the_whole_library_lacks_is_said_once(audit, kernels):
    assert codes(audit({LIBRARY: kernels}, gpu_archs=("8.0", "10.0"), kernel_archs={})) == ["gpu-arch-missing"]
