import pytest

from wheelgrid.causes import Cause

BUILD = "python -c 'from setuptools import build_meta; build_meta.build_wheel(\"dist\")'"
HANDLED = "try:\n    import absent\nexcept ImportError:\n    raise RuntimeError('install absent')\n"
IGNORED = "class A:\n    def __del__(self): 1 / 0\nA()\nraise KeyError('x')\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nimport absent\n", "setup.py:2: ModuleNotFoundError: No module named 'absent'"),
        ("import json\njson.loads('')\n", "setup.py:2: json.decoder.JSONDecodeError: Expecting value"),
        ("\n\ndef (:\n", "setup.py:3: SyntaxError: invalid syntax"),
        (HANDLED, "setup.py:4: RuntimeError: install absent"),
        (IGNORED, "setup.py:4: KeyError: 'x'"),
        ("raise OSError('\\n\\nno CUDA_HOME')", "setup.py:1: OSError: no CUDA_HOME"),
        ("import os\nos.abort()", "setup.py:2: Fatal Python error: Aborted"),
    ],
)
def test_exception_with_file_and_line(cause_of, source, expected):
    cause = cause_of("ulimit -c 0; python -X faulthandler setup.py", {"setup.py": source})
    assert cause.text.startswith(expected)
    assert not cause.infrastructure


def test_setup_py_run_by_setuptools(cause_of):
    cause = cause_of(BUILD, {"setup.py": "import os\nos.environ['CUDA_HOME']\n"})
    assert cause == Cause("setup.py:2: KeyError: 'CUDA_HOME'")


def test_import_error_in_an_installed_package(cause_of):
    files = {"site-packages/ops/__init__.py": "\nundefined_name\n", "check.py": "import ops\n"}
    error, origin = cause_of("PYTHONPATH=site-packages python check.py", files).text.splitlines()
    assert error == "site-packages/ops/__init__.py:2: NameError: name 'undefined_name' is not defined"
    assert origin == "reached from check.py:1"


FAILING = """\
def check(text):
    assert text == ": No space left on device"
def test_error_handling():
    pass
def test_first():
    print("a.cc:1:1: error: only output")
    check("")
def test_second():
    raise ValueError
"""


@pytest.mark.parametrize("flags", ["-v", "-q --tb=short --color=yes"])
def test_first_failing_test(cause_of, flags):
    cause = cause_of(f"python -m pytest {flags}", {"test_a.py": FAILING})
    assert cause.text.startswith("test_a.py:2: AssertionError: assert '' == ")
    assert cause.text.endswith("\nFAILED test_first")
    assert not cause.infrastructure


def test_report_without_tracebacks(cause_of):
    cause = cause_of("python -m pytest --tb=no", {"test_a.py": FAILING})
    assert cause.text.startswith("FAILED test_a.py::test_first")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nimport absent\n", "ModuleNotFoundError: No module named 'absent'"),
        ("\ndef (:\n", "SyntaxError: invalid syntax"),
    ],
)
def test_collection_error(cause_of, source, expected):
    cause = cause_of("python -m pytest", {"test_a.py": source})
    assert cause.text.startswith(f"test_a.py:2: {expected}\nERROR collecting test_a.py")


def test_broken_conftest(cause_of):
    cause = cause_of("python -m pytest", {"conftest.py": "import absent\n"})
    assert cause.text.startswith("conftest.py:1: ModuleNotFoundError: No module named 'absent'\n")
