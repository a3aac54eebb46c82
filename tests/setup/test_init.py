import json
import subprocess
import sys
import tomllib

import pytest
from support.project import PROJECTS, git

from wheelgrid.base.errors import ConfigError
from wheelgrid.machine.gpus import Gpu
from wheelgrid.model.config.matrix import read_matrix
from wheelgrid.model.templates import cell_values
from wheelgrid.setup.init import initialize
from wheelgrid.setup.origin import requirement_from
from wheelgrid.steps.plan.cells import expand_axes, resolve_settings

KERNEL = {"csrc/kernel.cu": "__global__ void k() {}\n"}
TORCH = {**KERNEL, "setup.py": "from setuptools import setup\nimport numpy, torch\nsetup()\n"}
PADDLE = {**KERNEL, "setup.py": "from paddle.utils.cpp_extension import setup\nsetup()\n"}
CPU_TEST = {"tests/test_plain.py": "import os\n"}
GPU_TEST = {"tests/test_device.py": "x.to('cuda')\n"}


@pytest.fixture
def empty(blank):
    blank.root.mkdir()
    git(blank.root, "init", "-q", "-b", "trunk")
    return blank


def init(project, **options):
    defaults = {"matrix": None, "package": None, "workflows": False, "gpus": [], "requirement": None}
    return initialize(project.root, **defaults | options)


def settings(project, event="local"):
    matrix = read_matrix(project.root / "wheelgrid.toml")
    (axes,) = expand_axes(matrix, "").values()
    return resolve_settings(matrix, cell_values(axes, "", ""), event, "")


def test_a_cuda_project_goes_from_init_to_a_tested_wheel(blank):
    blank.copy_from(PROJECTS / "tiny").write({"include/tinyfw.h": "#define TINYFW_ANSWER 42\n", **GPU_TEST})
    blank.edit("setup.py", "import tinyfw\n", "").edit("setup.py", ", tinyfw.get_include()", "")
    blank.edit("pyproject.toml", '"tinyfw"', "").commit()
    said = blank.wheelgrid("init", folder=None).out
    assert "wrote      wheelgrid.toml" in said and said.endswith("Next: wheelgrid run\n")
    record = blank.wheelgrid("run").record()
    assert (record["status"], record["tests"]["passed"], record["suites_not_run"]) == ("passed", 1, ["gpu"])
    nox = [sys.executable, "-m", "nox", "--list"]
    listed = subprocess.run(nox, cwd=blank.root, env=blank.environment(), capture_output=True, text=True)
    assert f"build_ops({record['id']})" in listed.stdout


def test_a_script_of_another_name_in_a_subfolder_builds(empty):
    script = "from setuptools import Extension, setup\nsetup(name='one', ext_modules=[Extension('one', ['one.c'])])\n"
    module = """\
        #include <Python.h>
        static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "one", "It is one.", -1};
        PyMODINIT_FUNC PyInit_one(void) { return PyModule_Create(&definition); }
    """
    test = "import one\ndef test_doc():\n    assert one.__doc__ == 'It is one.'\n"
    empty.write({"my ops/setup_ops.py": script, "my ops/one.c": module, "test/test_one.py": test}).commit()
    assert empty.wheelgrid("init", "--json").json["found"]["setup_script"] == "setup_ops.py"
    record = empty.wheelgrid("run").record()
    assert (record["status"], record["id"][:4]) == ("passed", "cpu-")


def test_nothing_is_overwritten(project):
    project.write({"noxfile.py": "# mine\n", ".github/workflows/wheelgrid-pr.yml": "# mine\n"})
    (project.root / ".github/actionlint.yml").symlink_to("nowhere")
    project.commit()
    answer = project.wheelgrid("init", "--workflows", "--json").json
    assert set(answer["skipped"]) == {
        "wheelgrid.toml",
        "noxfile.py",
        ".github/workflows/wheelgrid-pr.yml",
        ".github/actionlint.yml",
    }
    assert "wheelgrid.nox.register" in answer["notes"][0]
    assert {line[3:] for line in git(project.root, "status", "--porcelain", "-uall").splitlines()} == {
        *answer["written"]
    }
    assert init(project, workflows=True).written == ()


def test_a_matrix_in_pyproject_is_kept(empty):
    done = init(empty.write({"pyproject.toml": "[tool.wheelgrid.matrix]\ncuda = 'cpu'\npython = '3.12'\n"}))
    assert (done.written, done.skipped) == (("noxfile.py",), ("pyproject.toml",))
    assert 'register("pyproject.toml")' in (empty.root / "noxfile.py").read_text()


@pytest.mark.parametrize(
    ("files", "package", "version", "index", "cuda"),
    [
        (PADDLE | CPU_TEST, "paddlepaddle", "", None, "cu130"),
        (PADDLE | CPU_TEST | GPU_TEST, "paddlepaddle", "", None, "cu130"),
        (PADDLE | GPU_TEST, "paddlepaddle-gpu", "", "stable", "cu130"),
        (
            PADDLE | {"pyproject.toml": "project.dependencies = ['paddlepaddle_gpu>=3.5.0.dev0']"},
            *("paddlepaddle-gpu", ">=3.5.0.dev0", "nightly", "cu130"),
        ),
        (TORCH, "torch", "", None, "cu130"),
        (KERNEL | {"pyproject.toml": "build-system.requires = ['torch==2.9.1']"}, "torch", "==2.9.1", None, "cu129"),
        ({"setup.py": "", "op.cpp": "#include <ATen/ATen.h>"}, "torch", "", None, "cpu"),
        (KERNEL | {"pyproject.toml": "project.dependencies = ['torch']"}, None, "", None, "cu130"),
    ],
)
def test_the_framework_is_the_one_that_the_build_uses(empty, files, package, version, index, cuda):
    init(empty.write(files))
    cell = settings(empty)
    assert (cell.framework.package, cell.framework.version, cell.cuda) == (package, version, cuda)
    assert (cell.framework.index and cell.framework.index.split("/")[-3]) == index


def test_tests_are_split_by_device_and_get_what_they_import(empty):
    both = "import torch, yaml, helpers, obscure\nif torch.cuda.is_available(): devices = ['cpu', 'cuda']\n"
    helpers = "import scipy.special\ntry:\n    import pandas\nexcept ImportError:\n    pass\n"
    extras = "project.optional-dependencies.test = ['einops>=0.8', 'torch']"
    files = {"tests/test_both.py": both, "tests/helpers.py": helpers, "pyproject.toml": extras}
    done = init(empty.write(TORCH | CPU_TEST | GPU_TEST | files | {"tests/test_broken.py": "def ("}))
    cell = settings(empty)
    cpu, gpu = cell.test.suites.values()
    assert cpu.paths == ("tests/test_both.py", "tests/test_broken.py", "tests/test_plain.py")
    assert gpu.paths == ("tests/test_both.py", "tests/test_device.py")
    assert (cpu.gpus, gpu.gpus, gpu.optional, settings(empty, "pr").test.suites["gpu"].optional) == (0, 1, True, False)
    assert (cpu.requires, cell.build.requires) == (("einops>=0.8", "pyyaml", "scipy"), ("ninja", "numpy"))
    assert "import obscure;" in done.notes[0]


@pytest.mark.parametrize(("tests", "why"), [({}, "no tests"), (GPU_TEST, "need a GPU")])
def test_where_no_test_can_run_the_next_command_only_builds(empty, tests, why):
    done = init(empty.write(TORCH | tests))
    assert "--no-test" in done.next_command and why in done.notes[0]


def test_the_hosts_gpu_and_driver_shape_the_cell(empty):
    done = init(empty.write(KERNEL | GPU_TEST | {"setup.py": ""}), gpus=[Gpu("0", "GPU-a", "L4", "8.9", "550.54")])
    cell = settings(empty)
    assert (cell.cuda, cell.build.gpu_archs) == ("cu129", ("8.0", "8.9", "9.0"))
    assert "--no-test" not in done.next_command


def test_requires_python_and_linked_libraries_are_honoured(empty):
    init(empty.write(KERNEL | {"setup.py": "setup(python_requires='>=3.13', libraries=['cublas'])"}))
    assert (settings(empty).python, settings(empty).build.cuda_libraries) == ("3.13", True)


def test_several_packages_need_a_choice(empty):
    empty.write({f"{folder}/{name}": text for folder in ("a", "b", "third_party/c") for name, text in TORCH.items()})
    assert "several packages: a, b.\nName one with --package" in empty.wheelgrid("init", code=2).err
    init(empty, package="./b/")
    assert settings(empty).package.path == "b"


@pytest.mark.parametrize(
    ("files", "package", "problem"),
    [
        (KERNEL, None, "holds no Python package"),
        (TORCH, "..", "is no folder of"),
        (TORCH, "csrc", "has no pyproject.toml"),
        ({"pyproject.toml": "[project"}, None, "not valid TOML"),
        ({"pyproject.toml": "project.requires-python = 'new'"}, None, "is no specifier"),
        ({"pyproject.toml": "project.requires-python = '<3.8'"}, None, "the default images have"),
    ],
)
def test_a_project_that_cannot_be_read_is_left_alone(empty, files, package, problem):
    with pytest.raises(ConfigError, match=problem):
        init(empty.write(files), package=package)
    assert not {"wheelgrid.toml", "noxfile.py"} & {path.name for path in empty.root.iterdir()}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://token@git.example/w.git", "wheelgrid @ git+https://git.example/w.git@abc"),
        ("ssh://git@git.example/w.git", "wheelgrid @ git+ssh://git@git.example/w.git@abc"),
        ("file:///home/me/w", None),
        (7, None),
    ],
)
def test_the_origin_is_an_address_that_others_can_use(url, expected):
    assert requirement_from(json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}})) == expected


def test_a_known_origin_goes_into_the_noxfile_and_the_workflows(empty):
    origin = "wheelgrid @ git+https://git.example/w.git@abc"
    done = init(empty.write(TORCH), workflows=True, requirement=origin)
    assert tomllib.loads((empty.root / "noxfile.py").read_text().splitlines()[1][2:])["dependencies"] == ["nox", origin]
    assert f'DEFAULT: "{origin}"' in (empty.root / ".github/actions/wheelgrid/action.yml").read_text()
    assert 'branches: ["trunk"]' in (empty.root / ".github/workflows/wheelgrid-push.yml").read_text()
    assert "WHEELGRID_REQUIREMENT" not in str(done.notes)


def test_an_unknown_origin_is_asked_for(empty):
    assert "WHEELGRID_REQUIREMENT" in str(init(empty.write(TORCH), workflows=True).notes)
    assert "dependencies" not in (empty.root / "noxfile.py").read_text()
