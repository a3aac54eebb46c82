"""A wheel that passes must work for a user who has only its declared requirements."""

import pytest
from support.suites import counts, run_suites
from support.wheels import make_wheel

pytestmark = pytest.mark.shared_wheel


def test_an_import_that_only_the_test_tools_satisfy_fails(project):
    project.edit("tiny/__init__.py", "from tiny", "import packaging\nfrom tiny")
    failed = project.wheelgrid("run", code=1)
    assert "tiny/__init__.py:1: ModuleNotFoundError: No module named 'packaging'" in failed.cause()
    assert "The wheel imports packaging, but does not require it." in failed.cause()

    waiver = {"code": "undeclared-import", "member": "pack*", "reason": "The host application brings it."}
    project.configure(audit={"waive": [waiver]}).wheelgrid("test", "--wheel", failed.wheel())
    project.configure(audit=None).edit("pyproject.toml", '["tinyfw"]', '["tinyfw", "packaging"]').wheelgrid("run")


def test_a_library_that_only_the_toolkit_has_is_not_there_for_the_import(cuda_project):
    cuda_project.edit("tiny/__init__.py", "from tiny", "import ctypes\nctypes.CDLL('libcudart.so.13')\nfrom tiny")
    failed = cuda_project.wheelgrid("run", code=1)
    assert "libcudart.so.13" in failed.cause() and "waive toolkit-library" in failed.cause()
    waiver = {"code": "toolkit-library", "reason": "Our users have the toolkit."}
    cuda_project.configure(audit={"waive": [waiver]}).wheelgrid("test", "--wheel", failed.wheel())


def test_the_wheels_code_cannot_import_from_the_checkout(project, index):
    lazy = """
        import importlib

        def load(name):
            return importlib.import_module(name).WHERE
        """
    make_wheel(index.folder, "declared", "1", {"declared.py": "WHERE = 'installed'\n"})
    beside = {f"{name}.py": "WHERE = 'checkout'\n" for name in ("unshipped", "declared", "sound/plugin")}
    project.write({"tiny/lazy.py": lazy, "conftest.py": "", **beside}).configure(package={"indexes": [index.url]})
    project.edit("pyproject.toml", '["tinyfw"]', '["tinyfw", "declared"]')
    test = "from tiny.lazy import load\ndef test_{0}():\n    assert load('{0}') == '{1}'\n"
    sound = test.format("declared", "installed") + test.format("plugin", "checkout")
    _, suites = run_suites(
        project,
        {"leans": ({"test_a.py": test.format("unshipped", "checkout")}, {}), "sound": ({"test_b.py": sound}, {})},
    )
    assert (
        "No module named 'unshipped' in the wheel or its requirements, only in the checkout"
        in suites["leans"]["reason"]
    )
    assert (suites["sound"]["status"], counts(suites["sound"])) == ("passed", {"passed": 2})


def test_an_extension_that_does_not_load_fails_though_the_package_falls_back(project):
    project.edit(
        "csrc/module.c", "return PyModule_Create(&definition);", 'return PyErr_Format(PyExc_ImportError, "old");'
    )
    fallback = "try:\n    from tiny._native import answer\nexcept ImportError:\n    answer = lambda: 42\n"
    failed = project.write({"tiny/__init__.py": fallback}).wheelgrid("run", code=1)
    assert "does not load, and the tests went on without it: ImportError: old" in failed.cause()
    waiver = {"code": "module-broken", "member": "_native*", "reason": "It needs a newer CPU."}
    project.configure(audit={"waive": [waiver]}).wheelgrid("test", "--wheel", failed.wheel())


def test_nothing_may_take_the_wheels_place(project):
    replace = "f=$(python -c 'import tiny; print(tiny.__file__)'); rm -f $f; echo 'answer = lambda: 42' > $f"
    project.configure(test={"before": [replace]})
    assert "tiny/__init__.py was changed during the `before` commands" in project.wheelgrid("run", code=1).cause()
