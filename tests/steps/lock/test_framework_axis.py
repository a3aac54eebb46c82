import json
import subprocess
import sys

import pytest
from support.planning import ONE_CELL, plan_of
from support.project import CELL, OTHER_PYTHON, PUSH, PYTHON
from support.wheels import make_framework

from wheelgrid.base.errors import ConfigError

OTHER_CELL = f"cpu-py{OTHER_PYTHON.replace('.', '')}-x86_64"
TORCH = '[framework]\npackage = "torch"\n'


def test_the_axis_goes_into_ids_templates_overrides_and_the_specifier(tmp_path):
    text = """
        [matrix]
        cuda = "cu130"
        python = ["3.14", "cp314t"]
        flavor = "a-b"
        framework = [2.10, "2.13.*", "v2.14.0RC1"]
        exclude = [{ python = "3.14t", framework = ["2.10", "2.14.0rc1"] }]
        [package]
        local-version = "torch{framework}.{python_tag}.{python_abi}"
        [framework]
        package = "torch"
        [[override]]
        when.framework = "2.13"
        framework.version = "!=2.13.1"
    """
    cells = plan_of(tmp_path, text).cells
    assert [(c.id, c.settings.framework.version, c.settings.package.local_version) for c in cells] == [
        ("cu130-py314-x86_64-a-b-fw2.10", "==2.10.*", "torch2.10.cp314.cp314"),
        ("cu130-py314-x86_64-a-b-fw2.13", "!=2.13.1,==2.13.*", "torch2.13.cp314.cp314"),
        ("cu130-py314-x86_64-a-b-fw2.14.0rc1", "==2.14.0rc1", "torch2.14.0rc1.cp314.cp314"),
        ("cu130-py314t-x86_64-a-b-fw2.13", "!=2.13.1,==2.13.*", "torch2.13.cp314.cp314t"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('framework = ">=2"\n' + TORCH, "'>=2' is not a version of the framework"),
        ('framework = "2.13"\n', "framework.package: it is missing"),
        ('include = [{ framework = "2.13" }]\n' + TORCH, "Add matrix.framework too"),
        ('framework = "2.13"\nexclude = [{ framework = "2.31" }]\n' + TORCH, "no cell has the framework '2.31'"),
        ('[package]\nlocal-version = "{framework}"\n', "The matrix has no framework axis"),
        ('include = [{ python = "3.12t" }]\n', "has no free-threaded build"),
        ('[build]\nmanylinux = "2_28"\n', "Set repair = true"),
        ("[build]\nrepair = true\nmanylinux = 2_28\n", "write it like '2_28', in quotes"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(ConfigError, match=words):
        plan_of(tmp_path, ONE_CELL + text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('include = [{ cuda = ["cu126", "cu128"], python = ["3.14", "3.14t", "3.15"] }]\n[build]\nrepair = true', None),
        ('include = [{ cuda = "cu118" }]\n[build]\nimage = "mine"', None),
        ('include = [{ cuda = "cu118" }]', "cannot build cu118-py312-x86_64: they have no cu118 on x86_64, only cu126"),
        ('include = [{ python = "3.9" }]', "no Python 3.9 on x86_64, only 3.10, 3.11, 3.12, 3.13, 3.14, 3.14t, 3.15"),
        ('[build]\nrepair = true\nsystem-packages = "libffi-dev"', "with system-packages, the compiler is Debian's"),
    ],
)
def test_the_plan_says_what_the_default_images_cannot_do(tmp_path, text, words):
    assert [words in note for note in plan_of(tmp_path, ONE_CELL + text).notes] == ([True] if words else [])


def test_a_combination_that_is_not_published_fails_the_lock_or_is_left_out_all_the_way_to_the_upload(
    project, index, tmp_path
):
    tag = "cp{0}-cp{0}-linux_x86_64".format(PYTHON.replace(".", ""))
    for version in ("2.1.0", "2.1.3", "2.10.0"):
        make_framework(index.folder, version, tag=tag)
    project.configure(
        matrix={"python": [PYTHON, OTHER_PYTHON], "framework": ["1.0", "2.1"]},
        package={"local-version": "tinyfw{framework}"},
        publish=[{"to": (tmp_path / "bucket").as_uri(), "branches": "main"}],
    )
    assert f"no wheel of tinyfw==2.1.* for {OTHER_CELL}-fw2.1" in project.wheelgrid("lock", code=1).text

    only_new = {"exclude": [{"framework": "1.0", "python": OTHER_PYTHON}]}
    project.configure(framework={"skip-unpublished": True}, matrix=only_new).commit()
    result = project.wheelgrid("run", *PUSH)
    assert f"{OTHER_CELL}-fw2.1: Left out:" in result.text
    assert [cell["id"] for cell in result.read("run.json")["cells"]] == [f"{CELL}-fw1.0", f"{CELL}-fw2.1"]
    assert result.record(f"{CELL}-fw2.1")["framework"]["version"] == "2.1.3"
    published = sorted(wheel.name.split("-")[1] for wheel in (tmp_path / "bucket").rglob("*.whl"))
    assert published == ["1.0+tinyfw1.0", "1.0+tinyfw2.1"]
    assert "has no wheel for any selected cell" in project.wheelgrid("build", "--cell", f"{OTHER_CELL}-*", code=2).err


def test_a_nox_tag_selects_a_framework_version(project):
    project.configure(matrix={"framework": ["2.1", "2.13"]})
    project.write({"noxfile.py": "import wheelgrid.nox\n\nwheelgrid.nox.register()\n"})
    command = [sys.executable, "-m", "nox", "--list", "--json", "--tags", "fw2.1"]
    listed = subprocess.check_output(command, cwd=project.root, env=project.environment())
    assert [entry["session"] for entry in json.loads(listed)] == [f"build_ops({CELL}-fw2.1)"]
