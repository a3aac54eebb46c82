"""Wheels that serve many Pythons, and Pythons without the GIL."""

from support.project import PROJECTS
from support.wheels import make_wheel

LIMITED = """\
import sys

from setuptools import Extension, setup

limited = sys.version_info >= (3, {minor})
module = Extension("plain", ["csrc/plain.c"], py_limited_api=limited)
options = {{"bdist_wheel": {{"py_limited_api": "cp3{minor}"}}}} if limited else {{}}
setup(name="plain", version="1.0", ext_modules=[module], options=options)
"""


def plain(blank, *pythons):
    project = blank.copy_from(PROJECTS / "plain")
    return project.configure(matrix={"cuda": "cpu", "python": pythons}, test={"paths": "tests", "gpus": 0})


def cell(python):
    return f"cpu-py{python}-x86_64"


def test_an_abi3_wheel_is_built_once_tested_on_every_python_and_replayed_with_the_python_that_built_it(blank):
    project = plain(blank, "3.12", "3.11").write({"setup.py": LIMITED.format(minor=11)})
    project.commit()
    result = project.wheelgrid("run")
    older, newer = result.record(cell(311)), result.record(cell(312))
    assert older["tests"]["passed"] == newer["tests"]["passed"] == 1
    assert older["wheel"]["name"] == "plain-1.0-cp311-abi3-linux_x86_64.whl"
    assert result.wheel(cell(311)).read_bytes() == result.wheel(cell(312)).read_bytes()
    assert (older["wheel"]["python"], newer["wheel"]["python"]) == (None, "3.11")
    assert sum(result.log("build", cell(p)).count("running bdist_wheel") for p in (311, 312)) == 1
    again = project.wheelgrid("repro", result.record_file(cell(312)), code=None)
    assert (again.record()["status"], again.record()["wheel"]["key"]) == ("passed", older["wheel"]["key"])


def test_a_python_older_than_the_stable_abi_keeps_its_own_wheel_and_the_next_one_serves_the_rest(blank):
    project = plain(blank, "3.11", "3.12", "3.13").write({"setup.py": LIMITED.format(minor=12)})
    project.commit()
    result = project.wheelgrid("build", "--cell", cell(313), "--cell", cell(311))
    wheels = [result.record(cell(python))["wheel"] for python in (311, 313)]
    assert [(wheel["name"].split("-")[3], wheel["python"]) for wheel in wheels] == [("cp311", None), ("abi3", "3.12")]
    assert len(list(result.folder.glob("cells/*/*.whl"))) == 2


def test_a_free_threaded_cell_gets_its_own_dependencies_and_names_a_module_that_turns_the_gil_on(blank, tmp_path):
    for version, abi in (("1", "cp314t"), ("2", "cp314")):
        make_wheel(tmp_path / "more", "helper", version, {"helper.py": ""}, tag=f"cp314-{abi}-manylinux2014_x86_64")
    project = plain(blank, "3.14t").configure(package={"indexes": tmp_path / "more"}, test={"requires": "helper"})
    project.commit()
    result = project.wheelgrid("run")
    assert result.wheel().name == "plain-1.0-cp314-cp314t-linux_x86_64.whl"
    assert "helper==1" in result.record_file().with_name("requirements-test-default.txt").read_text()
    assert [finding["code"] for finding in result.record()["audit"]["findings"]] == ["gil-enabled"]
    assert "Importing plain turns the GIL back on. Once" in result.text

    declared = "PyObject *m = PyModule_Create(&definition); PyUnstable_Module_SetGIL(m, Py_MOD_GIL_NOT_USED); return m;"
    project.edit("csrc/plain.c", "return PyModule_Create(&definition);", declared)
    assert project.wheelgrid("run").record()["audit"]["findings"] == []
