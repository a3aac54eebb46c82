import pytest

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.settings import CellSettings
from wheelgrid.packages.project import build_requirements, read_project

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
SCIKIT_BUILD = '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
SCM_VERSION = 'metadata.version.provider = "scikit_build_core.metadata.setuptools_scm"'


def requirements(folder, files, **tables):
    for name, text in files.items():
        (folder / name).write_text(text)
    settings = CellSettings.model_validate({"cuda": "cpu", "python": "3.12", "arch": "x86_64", **tables})
    return set(build_requirements(settings, read_project(folder)))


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
