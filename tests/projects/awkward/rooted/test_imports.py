"""This folder's __init__.py makes pytest put the checkout first on sys.path."""

import importlib
import importlib.util
import subprocess
import sys

import pytest
import space.core
from tiny import lazy


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout


def test_a_namespace_package_is_the_wheels():
    assert "site-packages" in space.core.WHERE


def test_one_of_its_modules_needs_an_extra():
    pytest.importorskip("plotter")
    importlib.import_module("space.plots")


def test_the_package_looks_for_a_name_that_is_a_folder_of_the_checkout():
    assert not hasattr(lazy.load_if_there("triton"), "jit")


@pytest.mark.parametrize(("folder", "name"), [("build/jit", "kernel_a"), (".", "kernel_b")])
def test_the_package_imports_what_it_wrote(folder, name):
    assert lazy.compile_kernel(folder, name).VALUE == 7


def test_the_package_makes_a_submodule():
    assert lazy.compile_submodule("build/jit/tiny").VALUE == 8


def test_the_package_loads_a_plugin_from_where_the_test_says(monkeypatch):
    monkeypatch.setattr(sys, "path", ["extras", *sys.path])
    assert lazy.load("plugin").NAME == "plugin"


def test_a_child_with_no_environment_gets_the_wheel():
    assert python("import tiny; print(tiny.answer())", env={}) == "42\n"


def test_a_child_gets_a_stand_in_for_the_package(tmp_path):
    (tmp_path / "tiny.py").write_text("STAND_IN = True\n")
    assert python("import tiny; print(tiny.STAND_IN)", cwd=tmp_path) == "True\n"


def test_the_import_is_light():
    assert python("import sys, tiny; print({'json', 'unittest', 'ctypes'} & set(sys.modules))") == "set()\n"


def test_the_extension_is_made_to_fail_once(monkeypatch):
    python("import tiny._moody")
    monkeypatch.setenv("MOOD", "refuses")
    with pytest.raises(subprocess.CalledProcessError):
        python("import tiny._moody")


def test_the_package_is_blocked_and_imported_afresh(monkeypatch):
    monkeypatch.setitem(sys.modules, "tiny._native", None)
    monkeypatch.delitem(sys.modules, "tiny")
    with pytest.raises(ImportError):
        importlib.import_module("tiny")
    del sys.modules["tiny._native"]
    assert importlib.import_module("tiny").answer() == 42


def test_odd_things_stay_in_sys_modules_and_on_sys_path(tmp_path):
    (tmp_path / "bomb.py").write_text("raise SystemExit(3)\n")
    spec = importlib.util.spec_from_file_location("tiny.bomb", tmp_path / "bomb.py")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules["tiny.bomb"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules["tiny.nothing"] = None
    sys.path.append(tmp_path)
    assert importlib.util.find_spec("tiny.test_absent") is None
