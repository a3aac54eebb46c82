import json
import subprocess
import sys
import tomllib

import pytest
from support.project import PROJECTS, Project, git

from wheelgrid.base.errors import ConfigError
from wheelgrid.machine.gpus import Gpu
from wheelgrid.model.config.matrix import read_matrix
from wheelgrid.model.templates import cell_values
from wheelgrid.setup.init.origin import requirement_from
from wheelgrid.setup.init.write import initialize
from wheelgrid.steps.plan.cells import expand_axes, resolve_settings

KERNEL = {"csrc/kernel.cu": "__global__ void k() {}\n"}
TORCH = {**KERNEL, "setup.py": "from setuptools import setup\nimport numpy, torch\nsetup()\n"}
PADDLE = {**KERNEL, "setup.py": "from paddle.utils.cpp_extension import setup\nsetup()\n"}
CPU_TEST = {"tests/test_plain.py": "def test_plain(): pass\n"}
GPU_TEST = {"tests/test_device.py": "def test_device(): x.to('cuda')\n"}
L4 = Gpu("0", "GPU-a", "L4", "8.9", "550.54")
GATED = {"setup.py": "import paddle\nsetup(CUDAExtension if paddle.is_compiled_with_cuda() else CppExtension)"}
ON_STREAM = {"csrc/kernel.cu": "void f() { k<<<1, 1, 0, x.stream()>>>(); }"}


@pytest.fixture
def empty(tmp_path):
    """A checkout that is only read, so it needs no index."""
    git(tmp_path, "init", "-q", "-b", "trunk", "checkout")
    return Project(tmp_path / "checkout", {"WHEELGRID_CACHE": str(tmp_path / "cache")}, {"gpus": []})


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


def test_a_script_of_another_name_in_a_subfolder_builds(blank):
    script = "from setuptools import Extension, setup\nsetup(name='one', ext_modules=[Extension('one', ['one.c'])])\n"
    module = """\
        #include <Python.h>
        static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "one", "It is one.", -1};
        PyMODINIT_FUNC PyInit_one(void) { return PyModule_Create(&definition); }
    """
    test = "import one\ndef test_doc():\n    assert one.__doc__ == 'It is one.'\n"
    blank.write({"my ops/setup_ops.py": script, "my ops/one.c": module, "test/test_one.py": test})
    git(blank.root, "init", "-q")
    blank.write({"test/test_script.py": "import one\nassert one.__doc__\n"}).commit()
    assert blank.wheelgrid("init", "--json").json["found"]["setup_script"] == "setup_ops.py"
    record = blank.wheelgrid("run").record()
    assert [suite["tests"]["passed"] for suite in record["suites"].values()] == [1, 1]
    assert (record["status"], record["id"][:4]) == ("passed", "cpu-")


def test_nothing_is_overwritten(empty):
    project = empty.write(
        {"wheelgrid.toml": "", "noxfile.py": "# mine\n", ".github/workflows/wheelgrid-pr.yml": "# mine\n"}
    )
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
        (PADDLE | CPU_TEST | ON_STREAM, "paddlepaddle-gpu", "", "stable", "cu130"),
        (PADDLE | CPU_TEST | ON_STREAM | GATED, "paddlepaddle", "", None, "cpu"),
        (PADDLE | GATED, "paddlepaddle-gpu", "", "stable", "cu130"),
        (PADDLE | {"csrc/kernel.cu": "reduce(x, cub::Max());"}, "paddlepaddle", "", None, "cu129"),
        (PADDLE | {"csrc/kernel.cu": "// cub::Max() is gone"}, "paddlepaddle", "", None, "cu130"),
        (TORCH | {"csrc/kernel.cu": "reduce(x, cub::Max());"}, "torch", "<2.11", None, "cu129"),
        (TORCH, "torch", "", None, "cu130"),
        (TORCH | {"pyproject.toml": "build-system.build-backend = 'own'"}, "torch", "", None, "cu130"),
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


def suites_of(project):
    return {name: (suite.gpus, *suite.paths) for name, suite in settings(project).test.suites.items()}


def test_tests_that_can_use_a_gpu_get_one(empty):
    files = {
        "ops/testing.py": "devices = ['cpu']\nif torch.cuda.is_available():\n    devices += ['cuda:0']\n",
        "test/test_add.py": "from ops.testing import devices\n@parametrize('d', devices)\ndef test_add(d): pass\n",
        "test/test_pair.py": "@skipif(torch.cuda.device_count() < 2)\ndef test_pair(): x.to('cuda:1')\n",
    }
    init(empty.write(TORCH | files))
    assert suites_of(empty) == {
        "cpu": (0, "test/test_add.py"),
        "gpu": (1, "test"),
        "multi-gpu": (2, "test/test_pair.py"),
    }
    assert settings(empty).test.suites["gpu"].exclude == ("test/test_pair.py",)
    for event, optional in (("local", [False, True, True]), ("pr", [False] * 3)):
        assert [suite.optional for suite in settings(empty, event).test.suites.values()] == optional


@pytest.mark.parametrize(
    ("code", "on_cpu"),
    [
        ("D = 'cuda' if torch.cuda.is_available() else 'cpu'\ndef test_a(): x.to(D)", ["tests"]),
        ("def test_a(): pass\n@skipIf(not torch.cuda.is_available())\ndef test_b(): x.cuda()", ["tests"]),
        ("def test_a(): pass\ndef test_b(): x.cuda()", ["tests/test_plain.py", "tests/test_x.py::test_a"]),
        (
            "class T(TestCase):\n def go(s): x.cuda()\n def test_a(s): pass\n def test_b(s): s.go()",
            ["tests/test_plain.py", "tests/test_x.py::T::test_a"],
        ),
        ("class TestX:\n def setUp(s): set_device('gpu')\n def test_a(s): pass", ["tests/test_plain.py"]),
        ("pytestmark = skipif(not torch.cuda.is_available())\ndef test_a(): pass", ["tests/test_plain.py"]),
        ("def test_a(on_device): pass", ["tests/test_plain.py"]),
    ],
    ids=["falls back", "skips", "mixed", "method", "set-up", "all skip", "fixture"],
)
def test_the_suite_with_no_gpu_has_the_tests_that_pass_without_one(empty, code, on_cpu):
    fixture = "@fixture\ndef on_device(): return x.cuda()"
    init(empty.write(TORCH | CPU_TEST | {"tests/test_x.py": code, "tests/conftest.py": fixture}))
    assert suites_of(empty) == {"cpu": (0, *on_cpu), "gpu": (1, "tests")}


def test_tests_are_found_by_pytests_settings_and_scripts_are_run_as_such(empty):
    files = {
        "pytest.ini": "[pytest]\npython_files = test_*.py\n  check_*.py\ntestpaths = qa tests\n",
        "qa/check_a.py": "def test_a(): pass",
        "tests/test.py": "assert x.cuda()",
        "tools/test_model.py": "def test_model(): pass",
    }
    init(empty.write(TORCH | files))
    assert suites_of(empty) == {"cpu": (0, "qa/check_a.py"), "gpu-scripts": (1, "tests/test.py")}
    assert settings(empty).test.suites["gpu-scripts"].isolate == "file"


@pytest.mark.parametrize(
    ("files", "key", "value"),
    [
        ({"pyproject.toml": "project.optional-dependencies = {tests = ['scipy'], docs = ['x']}"}, "extras", "tests"),
        ({"setup.cfg": "[options.extras_require]\ntesting = scipy"}, "extras", "testing"),
        ({"pyproject.toml": "dependency-groups.test = ['scipy']"}, "groups", "test"),
        ({"pyproject.toml": "dependency-groups.test = ['a']\ntool.uv.sources.a.git = 'x'"}, "requires", "scipy"),
        ({"setup.py": "setup(install_requires=['scipy<2', 'six>=1'])"}, "requires", "scipy<2"),
        ({"tests/requirements.txt": "scipy"}, "requires_from", "tests/requirements.txt"),
        ({"requirements/test.txt": "scipy", "requirements/docs.txt": "x"}, "requires_from", "requirements/test.txt"),
        ({"test-requirements.txt": "scipy>=1\ngit+https://example.org/a"}, "requires", "scipy>=1"),
        ({"requirements-dev.txt": "scipy\nblack\npytest_cov"}, "requires", "pytest-cov scipy"),
    ],
)
def test_what_tests_need_is_taken_from_where_the_project_declares_it(empty, files, key, value):
    init(empty.write(TORCH | files | {"tests/test_a.py": "import scipy\ndef test_a(): pass"}))
    (suite,) = settings(empty).test.suites.values()
    keys = suite.model_dump(include={"extras", "groups", "requires", "requires_from"}, by_alias=False)
    assert {name: " ".join(values) for name, values in keys.items() if values} == {key: value}


def test_imports_are_installed_only_where_their_distribution_is_known(empty):
    files = {
        "tests/test_a.py": "import torch, yaml, helpers, obscure, listed\ndef test_a(): pass",
        "tests/test_b.py": "import from_git\ndef test_b(): x.to('cuda' if cuda.is_available() else 'cpu')",
        "tests/helpers.py": "import scipy.special\ntry:\n    import pandas\nexcept ImportError:\n    pass\n",
        "requirements.txt": "listed==0.1\nfrom-git\nfrom_git @ git+https://example.org/a",
        "requirements-build.txt": "cmake",
    }
    done, cell = init(empty.write(TORCH | files)), settings(empty)
    assert cell.test.suites["cpu"].requires == ("listed", "scipy", "pyyaml")
    assert (cell.build.requires, cell.build.requires_from) == (("numpy",), ("requirements-build.txt",))
    assert suites_of(empty) == {"cpu": (0, "tests/test_a.py"), "gpu": (1, "tests")}
    assert "import from_git, which" in done.notes[0] and "import obscure;" in done.notes[1]


def test_paddle_is_the_cpu_build_with_a_waiver_only_where_there_is_no_gpu(empty):
    init(empty.write(PADDLE | CPU_TEST | GPU_TEST))
    assert [(w.code, w.member) for w in settings(empty).audit.waive] == [("toolkit-library", "*")]
    assert "-O2" in settings(empty).build.env["NVCC_PREPEND_FLAGS"]
    (empty.root / "wheelgrid.toml").unlink()
    init(empty, gpus=[L4])
    assert (settings(empty).framework.package, settings(empty).audit.waive) == ("paddlepaddle-gpu", ())
    assert suites_of(empty) == {"default": (1, "tests")}


@pytest.mark.parametrize(
    ("script", "key", "value"),
    [
        ("import torch; flags = ['-std=c++17']", "min_cxx_standard", 20),
        ("import torch; flags = ['-std=c++20']", "min_cxx_standard", None),
        ("import paddle; flags = ['-std=c++14']", "min_cxx_standard", 17),
        ("import torch; setup(install_requires=['torch<2.9'], flags=['-std=c++17'])", "min_cxx_standard", None),
        ("flags = ['-gencode', 'arch=compute_86,code=sm_86']", "gpu_archs", ("8.6",)),
        ("flags = ['-arch=sm_90a', '-arch=sm_80']", "gpu_archs", ("8.0",)),
        ("import torch; setup(libraries=['cublas'])", "cuda_libraries", False),
        ("import paddle; setup(libraries=['cufft'])", "cuda_libraries", True),
    ],
)
def test_the_builds_own_flags_shape_the_cell(empty, script, key, value):
    init(empty.write(KERNEL | {"setup.py": script}))
    assert getattr(settings(empty).build, key) == value


def test_a_missing_submodule_is_fetched_first_unless_the_build_does_not_name_it(empty):
    empty.write(KERNEL | {"setup.py": "setup(include_dirs=['third_party/cutlass/include'])"})
    for path in ("third_party/cutlass", "docs/theme"):
        git(empty.root, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{path}")
    assert "--recursive third_party/cutlass && wheelgrid run" in init(empty).next_command
    assert settings(empty).package.optional_submodules == ("docs/theme",)


def test_an_extension_deep_in_a_large_repository_is_found_with_only_its_own_tests(empty, monkeypatch):
    script = "import paddle\nsetup(name='deep_ops', ext_modules=CUDAExtension(['k.cu']))"
    files = {
        "setup.py": "setup(name='models')",
        "deploy/infer.cu": "",
        "templates/pyproject.toml": "[project]\nname = {{ name }}",
        "models/layers/ops/setup.py": "setup()",
        "models/layers/ops/setup_ops.py": script,
        "models/layers/ops/k.cu": "",
        "models/older/than/that/setup.py": script,
        "models/older/than/that/k.cu": "",
        "tests/test_model.py": "import paddle, models\ndef test_model(): pass",
        "tests/test_ops.py": "import deep_ops\ndef test_ops(): pass",
    }
    done = init(empty.write(files))
    assert (done.found.package, done.found.setup_script) == ("models/layers/ops", "setup_ops.py")
    assert done.found.cpu_tests == ("tests/test_ops.py",) and "models/older/than/that" in str(done.notes)
    (empty.root / "wheelgrid.toml").unlink()
    monkeypatch.chdir(empty.root / "models/older/than/that")
    assert init(empty).found.package == "models/older/than/that"


@pytest.mark.parametrize(("tests", "why"), [({}, "no tests"), (GPU_TEST, "need a GPU")])
def test_where_no_test_can_run_the_next_command_only_builds(empty, tests, why):
    done = init(empty.write(TORCH | tests))
    assert "--no-test" in done.next_command and why in done.notes[0]


def test_the_hosts_gpu_and_driver_shape_the_cell(empty):
    done = init(empty.write(KERNEL | GPU_TEST | {"setup.py": ""}), gpus=[L4])
    cell = settings(empty)
    assert (cell.cuda, cell.build.gpu_archs) == ("cu129", ("8.0", "8.9", "9.0"))
    assert "--no-test" not in done.next_command


@pytest.mark.parametrize("python", ["3.13", "3.14"])
def test_requires_python_and_linked_libraries_are_honoured(empty, python):
    init(empty.write(KERNEL | {"setup.py": f"setup(python_requires='>={python}', libraries=['cublas'])"}))
    assert (settings(empty).python, settings(empty).build.cuda_libraries) == (python, True)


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
def test_the_origin_is_a_url_that_others_can_use(url, expected):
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
