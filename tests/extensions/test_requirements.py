import pytest

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.settings import CellSettings, Suite
from wheelgrid.packages.project import build_requirements, read_project, specifier_in, suite_requirements

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
SCIKIT_BUILD = '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
SCM_VERSION = 'metadata.version.provider = "scikit_build_core.metadata.setuptools_scm"'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def for_suite(folder, files, package=".", **keys):
    write(folder, files)
    found = suite_requirements(Suite.model_validate(keys), read_project(folder / package), folder, "paddlepaddle-gpu")
    return set(found) - {"pytest", "pytest-xdist"}


def requirements(folder, files, **tables):
    write(folder, files)
    settings = CellSettings.model_validate({"cuda": "cpu", "python": "3.12", "arch": "x86_64", **tables})
    return set(build_requirements(settings, read_project(folder), folder))


@pytest.mark.parametrize(
    ("files", "more"),
    [
        ({"setup.py": "import numpy as np, os\nfrom Cython.Build import cythonize"}, {"numpy", "cython"}),
        ({"setup.py": "from .numpy import x"}, set()),
        ({"setup.py": "setup(setup_requires=['pybind11>=2'])"}, {"pybind11>=2"}),
        ({"setup.py": "setup(setup_requires='pybind11')"}, {"pybind11"}),
        ({"setup.py": "setup(setup_requires=computed())"}, set()),
        ({"setup.py": "print 'Python 2'"}, set()),
        ({"setup.cfg": "[options]\nsetup_requires =\n  cffi\n  numpy>=2\n"}, {"cffi", "numpy>=2"}),
    ],
)
def test_what_a_lone_script_needs_is_read_from_it(tmp_path, files, more):
    assert requirements(tmp_path, files) == {"setuptools", "wheel", *more}


def test_imports_do_not_add_to_a_declared_list(tmp_path):
    assert requirements(tmp_path, {"pyproject.toml": SETUPTOOLS, "setup.py": "import numpy"}) == {"setuptools"}


def test_a_script_of_another_name_is_the_one_read(tmp_path):
    files = {"pyproject.toml": SETUPTOOLS, "setup.py": "import Cython", "ops.py": "import numpy"}
    assert requirements(tmp_path, files, package={"setup-script": "ops.py"}) == {"setuptools", "numpy"}


@pytest.mark.parametrize(
    ("table", "more"),
    [
        (SCM_VERSION, {"cmake", "setuptools-scm"}),
        ('cmake.version = ">=3.26,<4"', {"cmake>=3.26,<4"}),
        ('cmake.version = "CMakeLists.txt"', {"cmake"}),
        ('build.requires = ["nanobind", "own @ {root:uri}/own"]', {"cmake", "nanobind"}),
    ],
)
def test_what_scikit_build_would_ask_for_later_is_locked(tmp_path, table, more):
    files = {"pyproject.toml": f"{SCIKIT_BUILD}[tool.scikit-build]\n{table}\n"}
    assert requirements(tmp_path, files) == {"scikit-build-core", "ninja", *more}


def test_a_malformed_table_is_named(tmp_path):
    with pytest.raises(ConfigError, match="requirements cannot be read"):
        requirements(tmp_path, {"pyproject.toml": f"{SCIKIT_BUILD}[tool.scikit-build]\nmetadata = 1\n"})


OWN = """
[project]
name = "My_Ops"
optional-dependencies = { Test = ["scipy", "my-ops[more]"], more = ["einops", "my-ops[test]"], docs = ["sphinx"] }
[dependency-groups]
base = ["numpy<3", "paddlepaddle==3.1"]
test = [{ include-group = "base" }, "my.ops[more]"]
loop = [{ include-group = "loop" }]
"""


def test_a_requirements_file_is_read_as_pip_reads_it(tmp_path):
    files = {
        "pyproject.toml": OWN,
        "ci/all.txt": "\ufeff# tools\r\n--extra-index-url https://example.org/\r\n-r base.txt\r\n-c pins.txt\r\n"
        "tqdm==4.1 \\\r\n  --hash=sha256:00  # why\r\n-e .[docs]\r\nmy-ops\r\npaddlepaddle>=3\r\n",
        "ci/base.txt": "--requirement=all.txt\ntorch ; os_name == 'posix'\nyarl\nhttps://example.org/a-1-py3-none-any.whl",
        "ci/pins.txt": "yarl<2\nunused==1",
    }
    wheel = "a @ https://example.org/a-1-py3-none-any.whl"
    expected = {"tqdm==4.1", "sphinx", 'torch; os_name == "posix"', "yarl", "yarl<2", wheel}
    assert for_suite(tmp_path, files, requires_from="ci/all.txt") == expected
    tables = {"build": {"requires-from": "ci/all.txt"}, "framework": {"package": "paddlepaddle"}}
    assert requirements(tmp_path, {}, **tables) == expected | {"setuptools", "wheel"}


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({"ops/pyproject.toml": OWN}, {"extras": "test"}, {"scipy", "einops"}),
        ({"ops/pyproject.toml": OWN}, {"groups": "Test"}, {"numpy<3", "scipy", "einops"}),
        ({"pyproject.toml": OWN, "ops/setup.py": ""}, {"groups": "test"}, {"numpy<3", "scipy", "einops"}),
        ({"ops/setup.py": "T = ['a']\nsetup(extras_require={'dev': T + ['b']})"}, {"extras": "dev"}, {"a", "b"}),
        ({"ops/setup.cfg": "[options.extras_require]\ndev =\n  a  # why\n  b"}, {"extras": "dev"}, {"a", "b"}),
        (
            {"ops/pyproject.toml": OWN, "pyproject.toml": "project.dependencies = ['my-ops', 'paddlepaddle-gpu', 'a']"},
            {"requires-from": "pyproject.toml"},
            {"a"},
        ),
    ],
)
def test_a_suite_gets_what_the_project_declares_but_not_the_package_or_framework(tmp_path, files, keys, expected):
    assert for_suite(tmp_path, files, "ops", **keys) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"extras": "tests"}, "(?s)no extra 'tests'.*Did you mean 'test'"),
        ({"groups": "bass"}, "(?s)no dependency group 'bass'.*Did you mean 'base'"),
        ({"groups": "loop"}, "'loop' cannot be read: Cyclic"),
        ({"requires-from": "missing.txt"}, "Cannot read .*missing.txt"),
        ({"requires-from": "git.txt"}, "git.txt: 'git.https://example.org/a' is not a requirement that can be locked"),
    ],
)
def test_requirements_that_cannot_be_had_are_named(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        for_suite(tmp_path, {"pyproject.toml": OWN, "git.txt": "-e git+https://example.org/a"}, **keys)


def test_the_framework_s_specifier_is_found(tmp_path):
    write(tmp_path, {"pyproject.toml": OWN, "r.txt": "torch==1; sys_platform == 'darwin'\nTorch >= 2.4\njax"})
    assert specifier_in(tmp_path / "pyproject.toml", ("paddlepaddle", "paddlepaddle-gpu")) == "==3.1"
    assert specifier_in(tmp_path / "r.txt", ("torch",)) == ">=2.4"
    with pytest.raises(ConfigError, match="gives no version for jax"):
        specifier_in(tmp_path / "r.txt", ("jax",))
