import re
import shlex
import tomllib

import pytest
from support.project import PROJECTS, PYTHON, REPOSITORY

from wheelgrid.cli.main import parse
from wheelgrid.cli.parser import COMMANDS, make_parser
from wheelgrid.model.config.matrix import Matrix
from wheelgrid.model.config.runner import Runner
from wheelgrid.model.config.schema import json_schema
from wheelgrid.model.records import CellRecord

PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wheelgrid ")]


def reference(name):
    return (REPOSITORY / "docs" / "reference" / f"{name}.md").read_text()


@each_page
def test_examples_are_accepted_and_links_lead_somewhere(page):
    for words in commands(page):
        assert parse(make_parser(), words).command == words[0]
    for text in blocks(page, "toml"):
        tables = tomllib.loads(text)
        if tables.keys() <= json_schema("runner")["properties"].keys():
            Runner.read(tables, page.name)
        else:
            Matrix.read({"matrix": {"cuda": "cu130", "python": "3.12"}, **tables}, page.name)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [
        page for page in PAGES if page.name != "README.md" and f"({page.relative_to(REPOSITORY)})" not in readme
    ] == []


def test_the_reference_names_every_key_command_and_field():
    tables = json_schema("matrix")["$defs"]
    keys = {key for name, table in tables.items() if name != "Events" for key in table["properties"]}
    pages = {"matrix": reference("matrix") + reference("publishing")}
    wanted = {
        "matrix": keys - {"package", "framework", "build", "test", "audit"},
        "runner": json_schema("runner")["properties"],
        "commands": COMMANDS,
        "records": CellRecord.model_fields,
    }
    texts = {page: pages.get(page) or reference(page) for page in wanted}
    assert [(page, n) for page, names in wanted.items() for n in names if f"`{n}`" not in texts[page]] == []


def test_the_tutorial_works_as_written(blank):
    project = blank.copy_from(PROJECTS / "tiny")
    (project.root / "csrc/kernel.cu").unlink()
    project.edit("pyproject.toml", 'dependencies = ["tinyfw"]\n', "").edit("setup.py", "import tinyfw\n", "")
    project.edit("setup.py", ", tinyfw.get_include()", "").edit(
        "csrc/core.c", "#include <tinyfw.h>", "#define TINYFW_ANSWER 7"
    )
    project.write({"setup.py": (project.root / "setup.py").read_text().replace(".cu", "")}).commit()
    steps = commands(REPOSITORY / "docs" / "tutorial.md")
    assert [words[0] for words in steps] == ["init", "run", "plan", "run", "repro", "repro", "run", "report"]
    cells = f"*-py{PYTHON.replace('.', '')}-*"
    init, first, plan, run, shell, worktree, again, report = ([w.replace("*-py312-*", cells) for w in s] for s in steps)
    project.wheelgrid(*init, folder=None)
    assert "imported tiny" in project.wheelgrid(*first, folder=None).out
    project.wheelgrid(*plan, folder=None)
    record = re.search(r"replay: wheelgrid repro (.*)", project.wheelgrid(*run, folder=None, code=1).out)[1]
    assert "test_answer.py" in project.wheelgrid("repro", record, *shell[2:], folder=None, typed="ls tests\n").out
    project.edit("csrc/core.c", "ANSWER 7", "ANSWER 42")
    project.wheelgrid("repro", record, *worktree[2:], folder=None)
    assert "1 passed" in project.wheelgrid(*again, folder=None).out
    assert project.wheelgrid(*report, folder=None).out.strip().endswith("report.html")
