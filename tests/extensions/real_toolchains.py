"""The toolchains that only some cells' default images have. Too long for CI: `nox -s toolchains` runs it."""

import pytest
from extensions.test_repair import on_glibc_2_28, shown_policy

from wheelgrid.environment.venv import unpack


@pytest.mark.parametrize(("cuda", "python"), [("cu130", "3.14"), ("cu126", "3.14t"), ("cu128", "3.15")])
def test_a_cuda_wheel_is_repaired_replayed_and_imported_on_glibc_2_28(docker_project, machine, tmp_path, cuda, python):
    docker_project.configure(matrix={"cuda": cuda, "python": python}, build={"repair": True}).commit()
    result = docker_project.wheelgrid("run")
    wheel, record = result.wheel(), result.record()
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    assert "manylinux_2_17_x86_64" <= shown_policy(wheel) <= "manylinux_2_28_x86_64"
    assert list(record["audit"]["gpu_code"].values()) == [["sm_80"]]
    assert docker_project.wheelgrid("repro", result.record_file()).wheel().read_bytes() == wheel.read_bytes()
    unpack(wheel, tmp_path / "wheel")
    ran = on_glibc_2_28(machine, python, tmp_path / "wheel/site", "import tiny; print(tiny.answer())")
    assert ran.stdout == "42\n", ran.stderr
