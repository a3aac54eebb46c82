"""Leaving out Python's bindings, held to the machine code of real Paddle and PyTorch. `nox -s bindings` runs it."""

import os
import re
import subprocess
import zipfile

import pytest
from support.machine_code import host_functions, kernels
from support.project import PYTHON, REPOSITORY

# Kernels and their launchers, in files that include paddle/extension.h and torch/extension.h.
PACKAGES = {"paddle": "paddlepaddle", "torch": "torch"}
INITIALISER = r"_GLOBAL__sub_I|__static_initialization_and_destruction"
MAY_DIFFER = (
    # It registers the kernels, and the constants that Thrust declares for the GPU, whether or not any code uses them.
    "__nv_cudaEntityRegisterCallback",
    # A static function of the bindings themselves, of which each file that has them gets a copy.
    "pybind11::detail::function_record_PyTypeObject_methods::reduce_ex_impl",
    # gcc keeps or drops its clean-up for an exception, by the order in which it meets the templates.
    "::_M_construct<char const*>",
)
# What only the bindings' initialisers call. Paddle's own library defines these three values too.
LOST = {"paddle": r"phi::RegisterStaticType<phi::(DeviceContext|StorageProperties|TensorBase)>", "torch": r"(?!)"}


def demangled(names):
    return subprocess.check_output(["c++filt"], input="\n".join(names), text=True).splitlines()


def called_at_start(library):
    listing = subprocess.check_output(["objdump", "-d", "--no-addresses", library], text=True)
    bodies = re.findall(rf"(?m)^<.*(?:{INITIALISER}).*>:\n((?:\t.*\n)*)", listing)
    return set(demangled(re.findall(r"call +<([^@>]+)", "".join(bodies))))


def compare(lean, whole, toolkit, may_be_lost):
    compiled = kernels(lean, toolkit)
    assert compiled == kernels(whole, toolkit) != []
    fewer, more = host_functions(lean), host_functions(whole)
    assert len(fewer) > 100
    differing = demangled(name for name in fewer if fewer[name] != more.get(name) and not re.search(INITIALISER, name))
    assert [name for name in differing if not any(part in name for part in MAY_DIFFER)] == []
    assert called_at_start(lean)
    lost = called_at_start(whole) - called_at_start(lean)
    assert [name for name in lost if not re.search(may_be_lost, name)] == []
    print(
        f"{len(compiled)} kernels and {len(fewer)} functions compared; {len(differing)} differ, {len(lost)} calls lost"
    )


@pytest.mark.parametrize("package", PACKAGES)
def test_a_file_has_the_same_machine_code_without_the_bindings(blank, engine, cuda_home, package):
    project = blank.copy_from(REPOSITORY / "benchmarks/packages" / package)
    project.runtime = "docker"
    del project.runner["index"]
    project.env["WHEELGRID_CACHE"] = os.environ.get("TORCH_TEST_CACHE", project.env["WHEELGRID_CACHE"])
    # What gcc inlines depends on all else in a file, so host code is compared unoptimized. Kernels stay optimized.
    build = {"gpu-archs": ["8.0"], "env": {"NVCC_APPEND_FLAGS": "-O0"}}
    project.configure(matrix={"cuda": ["cu130"], "python": [PYTHON]}, framework={"package": PACKAGES[package]})
    project.configure(build=build, test={"paths": ["tests"], "gpus": 0}).commit()

    def library(skip):
        # Against CPU Paddle, unoptimized code fails the audit.
        result = project.configure(build={"skip-unused-bindings": skip}).wheelgrid("build", code=None)
        files = result.record()["wheel"]["files"]
        assert {file["without_bindings"] for file in files if file["source"].endswith(".cu")} == {skip}
        print(result.record()["framework"])
        with zipfile.ZipFile(result.wheel()) as wheel:
            return wheel.extract(next(name for name in wheel.namelist() if name.endswith(".so")), result.folder)

    compare(library(True), library(False), cuda_home("cu130"), LOST[package])
