import os
import random
import re
import subprocess

import pytest
from support.planning import ONE_CELL, plan_of

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.globs import matching
from wheelgrid.base.secrets import without_credentials
from wheelgrid.source.changes import Changes

GRID = """
[matrix]
cuda = ["cu129", "cu130"]
python = ["3.11", "3.12"]
flavor = ["release", "develop"]
exclude = [{ cuda = "cu129", python = "3.11" }, { cuda = "cu130", flavor = "develop" }]
include = [{ cuda = "cu132", python = "3.12", arch = "aarch64", flavor = "release" }]

[event.pr]
cells = ["cu129-py312-x86_64-*"]
"""


def test_cells_come_from_axes_excludes_and_includes(tmp_path):
    assert plan_of(tmp_path, GRID).selected == (
        "cu129-py312-x86_64-release",
        "cu129-py312-x86_64-develop",
        "cu130-py311-x86_64-release",
        "cu130-py312-x86_64-release",
        "cu132-py312-aarch64-release",
    )


def test_an_event_has_its_own_cells_and_a_selection_narrows_them(tmp_path):
    plan = plan_of(tmp_path, GRID, "pr", ["*-DEVELOP"])
    assert [cell.flavor for cell in plan.cells] == ["release", "develop"]
    assert plan.selected == ("cu129-py312-x86_64-develop",)
    assert plan.left_out["cu132-py312-aarch64-release"] == "not in event.pr.cells"


@pytest.mark.parametrize(
    ("text", "globs", "words"),
    [
        (GRID, ["cu129-py312-x86_64-relaese"], "Did you mean 'cu129-py312-x86_64-release'"),
        (GRID + '[event.push]\ncells = "cu128-*"', [], "event.push.cells: 'cu128-*' matches no cell"),
        (GRID + '[[override]]\nwhen = { flavor = "relase" }', [], "Did you mean 'release'"),
        (GRID + '[[publish]]\nto = "s3://a/"\ntags = "v*"\nwhen.cuda = "cpu"', [], "matches no cell of a push"),
        (ONE_CELL + "exclude = [{}]", [], "the matrix has no cell"),
        (
            ONE_CELL + '[test]\npaths = "test"',
            [],
            "test.paths: 'test' matches nothing in the checkout.\nDid you mean 'tests'",
        ),
        (ONE_CELL + '[test]\npaths = "tests"\nwhen-changed = "scr/**"', [], "when-changed: 'scr/**' matches nothing"),
        (ONE_CELL + '[test]\npaths = "tests"\nskip-list = "skips.txt"', [], "Did you mean 'skip.txt'"),
        (ONE_CELL + '[test]\ncommand = "true"', [], "it has no {junit}"),
        (ONE_CELL + '[package]\npath = "../other"', [], "outside the checkout"),
        (ONE_CELL + '[package]\ninputs = "csrc/**"', [], "package.inputs"),
        (ONE_CELL + '[build]\nimage = "a:{cuda_verison}"', [], "Did you mean 'cuda_version'"),
        (ONE_CELL + '[build]\nimage = "a:{flavor}"', [], "no flavor axis"),
    ],
)
def test_an_entry_that_would_have_no_effect_is_an_error(tmp_path, text, globs, words):
    with pytest.raises(ConfigError) as raised:
        plan_of(tmp_path, text, globs=globs)
    assert words in str(raised.value)


def test_overrides_merge_tables_replace_lists_and_append_extras(tmp_path):
    (cell,) = plan_of(
        tmp_path,
        ONE_CELL
        + """
[framework]
package = "fw"
index = "https://example.invalid/{cuda}/"
[build]
requires = ["a"]
gpu-archs = ["8.0", "9.0"]
env = { KEPT = "{python_tag} {cuda_version} {arch} {{cuda}} ${HOME}", CHANGED = "no" }
[[override]]
when = { cuda = ["cu129", "cu130"], event = "pr" }
build = { requires-extra = ["b-cu{cuda_major}"], gpu-archs = ["8.0"], env.CHANGED = "first" }
[[override]]
when = { python = "3.12" }
build = { requires-extra = ["c"], env.CHANGED = "last" }
framework.url = "fw.whl"
[[override]]
when = { event = "push" }
build.requires = ["never"]
""",
        "pr",
    ).cells
    build, framework = cell.settings.build, cell.settings.framework
    assert build.requires == ("a", "b-cu13", "c")
    assert build.gpu_archs == ("8.0",)
    assert build.env == {"KEPT": "cp312 13.0 x86_64 {cuda} ${HOME}", "CHANGED": "last"}
    assert (framework.index, framework.url) == (None, "fw.whl")


SUITES = """
[test]
paths = ["tests/test_a.py"]
requires = ["numpy"]
timeout = 5
[test.suites.kernels]
when-changed = ["src/**"]
[test.suites.multi]
paths = ["tests/multi"]
gpus = 2
requires-extra = ["mpi"]
when-changed = ["*.md"]
"""


def test_named_suites_start_from_the_test_table_and_replace_it(tmp_path):
    suites = plan_of(tmp_path, ONE_CELL + SUITES).cells[0].settings.test.suites
    assert {name: (s.paths, s.gpus, s.timeout, s.requires) for name, s in suites.items()} == {
        "kernels": (("tests/test_a.py",), 1, 5, ("numpy",)),
        "multi": (("tests/multi",), 2, 5, ("numpy", "mpi")),
    }


@pytest.mark.parametrize(
    ("changed", "left_out"),
    [
        ("src/a.cu", ["multi"]),
        ("docs/index.md", ["kernels"]),
        ("tests/multi/test_b.py", ["kernels"]),
        # A change to the wheel is never left untested.
        ("setup.py", []),
        ("docs/conf.py", ["kernels", "multi"]),
        ("tests/conftest.py", []),
        ("uv.lock", []),
        ("wheelgrid.images.json", []),
        ("wheelgrid.toml", []),
    ],
)
def test_changed_files_pick_the_suites(tmp_path, changed, left_out):
    plan = plan_of(tmp_path, ONE_CELL + SUITES, "pr", changes=Changes((changed,)))
    assert list(plan.cells[0].suites_left_out) == left_out


@pytest.mark.parametrize(
    ("glob", "found"),
    [
        ("*.py", ["a.py", "p/b.py", "p/q/c.py"]),
        ("p/*.py", ["p/b.py"]),
        ("p/**", ["p/b.py", "p/q/c.py"]),
        ("./p/q/", ["p/q/c.py"]),
        ("**/c.py", ["p/q/c.py"]),
        ("p", ["p/b.py", "p/q/c.py"]),
        ("q", []),
    ],
)
def test_globs(glob, found):
    assert matching([glob], ["a.py", "p/b.py", "p/q/c.py", "pp.txt"]) == found


def test_a_branch_name_stays_text_in_a_command_whatever_quotes_surround_it(tmp_path):
    rng = random.Random(7)
    pieces = [
        "$(touch${IFS}pwned)",
        "`touch${IFS}pwned`",
        ";touch${IFS}pwned;",
        "'",
        '"',
        "{cuda}",
        "$HOME",
        "é",
        "&",
        "x",
    ]
    command = """printf '%s\\\\n' {branch} "{branch}" '{branch}' "it's {branch}" \\\\"{branch}"""
    for _ in range(40):
        branch = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        plan = plan_of(tmp_path, f'{ONE_CELL}[build]\nbefore = """{command} """', branch=branch)
        env = {"PATH": os.defpath, "WHEELGRID_BRANCH": plan.branch}
        (filled,) = plan.cells[0].settings.build.before
        output = subprocess.run(["sh", "-c", filled], env=env, cwd=tmp_path, capture_output=True, text=True).stdout
        assert output.splitlines() == [branch, branch, branch, f"it's {branch}", f'"{branch}']
    assert not (tmp_path / "pwned").exists()


def test_a_suite_named_by_a_test_id_runs_when_its_file_changes(tmp_path):
    suites = SUITES.replace('["tests/multi"]', '["tests/multi/test_b.py::test_y"]')
    plan = plan_of(tmp_path, ONE_CELL + suites, "pr", changes=Changes(("tests/multi/test_b.py",)))
    assert list(plan.cells[0].suites_left_out) == ["kernels"]


def test_with_inputs_only_they_can_alter_the_wheel(tmp_path):
    matrix = f'{ONE_CELL}[package]\ninputs = ["setup.py"]\n{SUITES}'
    for changed, left_out in (("setup.py", 0), ("tools/other.py", 2)):
        assert len(plan_of(tmp_path, matrix, "pr", changes=Changes((changed,))).cells[0].suites_left_out) == left_out


def test_only_credentials_are_taken_out_of_a_url():
    for kept in ("ssh://deploy@host/x.git", f"docker://name@sha256:{'0' * 64}", "docker://name:1.2@sha256:ab"):
        assert without_credentials(f"tool {kept}") == f"tool {kept}"
    for url in ("https://token@host/", "git+https://me:secret@host/", "ftp://me:secret@host/"):
        assert without_credentials(url) == re.sub("//.*@", "//", url)


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "a = {{ {} = 1 }}"])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, monkeypatch, line):
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(ConfigError, match="nested more than"):
        plan_of(tmp_path, line.format(" . ".join(["a", '"b"', "'c'"] * 10_000)))
