import zipfile

import pytest
from support.project import PROJECTS, PYTHON

from wheelgrid.steps.audit.wheel import Expectation, audit_wheel


@pytest.fixture
def cmake_project(blank):
    blank.copy_from(PROJECTS / "cmake").configure(
        matrix={"cuda": ["cu130"], "python": [PYTHON]},
        build={"gpu-archs": ["8.0", "9.0+PTX"]},
        test={"paths": ["tests"], "gpus": 0},
    )
    blank.commit()
    return blank


def test_a_lone_setup_py_with_no_framework_passes(plain):
    record = plain.wheelgrid("run").record()
    assert (record["status"], record["framework"], record["tests"]["passed"]) == ("passed", None, 1)


def test_a_script_of_another_name_is_run_in_place_of_setup_py(plain):
    (plain.root / "setup.py").rename(plain.root / "setup_ops.py")
    plain.write({"setup.py": "raise SystemExit('the wrong script')"})
    plain.configure(package={"setup-script": "setup_ops.py"}).commit()
    assert plain.wheelgrid("run").record()["status"] == "passed"


def test_an_abi3_wheel_keeps_its_tag(plain):
    limited = '"csrc/plain.c"], py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x03090000")]'
    plain.edit("setup.py", '"csrc/plain.c"]', limited)
    plain.write({"setup.cfg": "[bdist_wheel]\npy_limited_api = cp39\n"}).commit()
    result = plain.wheelgrid("run")
    assert result.record()["status"] == "passed"
    assert result.wheel().name == "plain-1.0-cp39-abi3-linux_x86_64.whl"
    with zipfile.ZipFile(result.wheel()) as wheel:
        assert "plain.abi3.so" in wheel.namelist()


@pytest.mark.own_objects
def test_cmake_compiles_the_asked_architectures_once(cmake_project):
    first = cmake_project.wheelgrid("run")
    assert first.record()["status"] == "passed"
    assert {"csrc/kernel.cu", "csrc/module.c"} <= set(first.record()["wheel"]["compiled"])
    (targets,) = audit_wheel(first.wheel(), Expectation()).gpu_code.values()
    assert set(targets) == {"sm_80", "sm_90", "compute_90"}

    cmake_project.write({"NEWS": "No source changed."}).commit()
    second = cmake_project.wheelgrid("build").record()["wheel"]
    # CMake's own probes of the compiler run in a new folder each time.
    own = [source for source in second["compiled"] if source.startswith("csrc/")]
    assert (second["reused"], own, second["cached_objects"]) == (False, [], 2)
    assert second["sha256"] == first.record()["wheel"]["sha256"]
