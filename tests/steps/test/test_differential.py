"""Awkward but sound suites give the same outcomes under wheelgrid as under plain pytest or bash on pip's wheel."""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import venv
from xml.etree import ElementTree

import pytest
from support.project import PROJECTS, PYTHON, REPOSITORY
from support.suites import PASSES, run_suites

pytestmark = [
    pytest.mark.shared_wheel,
    pytest.mark.skipif(f"3.{sys.version_info.minor}" != PYTHON, reason="the plain side needs the cell's Python"),
]
ENV = {"CORE_LIMIT": "1" if resource.getrlimit(resource.RLIMIT_CORE)[1] else "0"}
# pytest's own last word on each test. Its JUnit report would mix a test's subtests in.
RECORDER = """
import os

def pytest_configure(config):
    if "OUTCOMES" in os.environ:
        config.outcomes = os.environ.pop("OUTCOMES")

def pytest_terminal_summary(terminalreporter, config):
    import json
    kinds = dict(passed="passed", xpassed="passed", skipped="skipped", xfailed="skipped", failed="failed")
    stats = [(r, kinds[kind]) for kind in kinds for r in terminalreporter.stats.get(kind, ())]
    if hasattr(config, "outcomes"):
        with open(config.outcomes, "w") as file:
            json.dump({r.nodeid: kind for r, kind in stats if not hasattr(r, "context")}, file)
"""
SHELL = """\
mkdir -p build/here && cd $_
test "$_" = build/here && cd ../..
pytest --version --version && pytest --collect-only -q sound
pytest -p no:xdist hooks sound/test_processes.py -k 'not pool' --junitxml={junit}
mkdir -p build/there && cd $_
test "$(basename "$PWD")" = there
set -u; unset WHEELGRID_JUNIT; PATH=
false | true || test "${PIPESTATUS[*]}" = "1 0"
"""
SOUND = {
    "one-process": {"paths": ["sound", "rooted"], "args": ["-W", "error", "-p", "no:cacheprovider"]},
    "workers": {"paths": ["sound/test_replaces.py", "hooks", "rooted"], "workers": 2},
    "own-loop": {
        "paths": ["hooks", "needy"],
        "env": {"OWN_LOOP": "1", "MOOD": "needs"},
        "isolate": "file",
        "args": ["-p", "no:xdist"],
    },
    "doctests": {"paths": ["tiny"], "args": ["--doctest-modules", "--ignore=tiny/future.py"]},
    "importlib": {
        "paths": ["tiny/tests", "tiny/lazy.py"],
        "args": ["--import-mode=importlib", "--doctest-modules"],
    },
    "shell": {"paths": ["sound"], "command": SHELL},
    "scripts": {"paths": ["scripts"], "isolate": "file", "command": "python {file}"},
}
UNDER_PYTEST_6 = {
    "one-process": {"paths": ["faked", "sound", "rooted"], "requires": ["freezegun", "pyfakefs"]},
    "workers": {"paths": ["hooks"], "workers": 2},
    "files": {"paths": ["tiny/tests"], "isolate": "file"},
    "doctests": SOUND["doctests"],
}


@pytest.fixture
def awkward(project):
    project.copy_from(PROJECTS / "awkward").write({"tiny/future.py": "syntax of the future\n"})
    inputs = ["csrc", "tiny", "space", "setup.py", "pyproject.toml"]
    return project.configure(package={"inputs": inputs}, test={"env": ENV})


class Plain:
    """pip's install of the wheel, and a copy of the checkout without the package's source, which would hide it."""

    def __init__(self, project, wheel, folders, requires=()):
        self.root = project.root.parent / "plain"
        self.checkout = self.root / "checkout"
        shutil.copytree(project.root, self.checkout, ignore=shutil.ignore_patterns("tiny", "space", ".git"))
        venv.create(self.root / "env", symlinks=True)
        self.site = self.root / f"env/lib/python{PYTHON}/site-packages"
        pip = [sys.executable, "-m", "pip", "--python", self.root / "env/bin/python", "install", "-q", "--no-index"]
        links = [f"--find-links={folder}" for folder in folders]
        subprocess.run([*pip, "--no-compile", *links, wheel, "pytest", "pytest-xdist", *requires], check=True)
        (self.site / "recorder.py").write_text(RECORDER)
        (self.root / "tmp").mkdir()

    def outcomes(self, suite):
        if suite.get("isolate") and "command" in suite:
            files = sorted(path.relative_to(self.checkout) for path in self.checkout.glob(f"{suite['paths'][0]}/*.py"))
            for file in files:
                self._run(suite["command"].replace("{file}", str(file)), suite)
            return {junit_name(str(file)): "passed" for file in files}
        workers = ["-n", str(suite["workers"])] if "workers" in suite else []
        plain = shlex.join(["pytest", *workers, *suite.get("args", ()), *suite["paths"]])
        self._run(suite.get("command", plain).replace("{junit}", str(self.root / "junit.xml")), suite)
        found = json.loads((self.root / "outcomes.json").read_text())
        return {junit_name(test_id): outcome for test_id, outcome in found.items()}

    def _run(self, command, suite):
        env = {
            **ENV,
            **suite.get("env", {}),
            "PATH": f"{self.root}/env/bin:{os.environ['PATH']}",
            "TMPDIR": str(self.root / "tmp"),
            "PYTEST_ADDOPTS": "-p recorder",
            "OUTCOMES": str(self.root / "outcomes.json"),
        }
        # Tests that lie in the package run where pip has put them.
        folder = self.site if suite["paths"][0].startswith("tiny") else self.checkout
        shell = ["bash", "-e", "-o", "pipefail", "-c", command]
        ended = subprocess.run(shell, cwd=folder, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr


def junit_name(test_id):
    """One spelling for pytest's ids and for those of a JUnit report."""
    return test_id.replace(".py", "").replace("::", ".").replace("/", ".")


def outcomes_in(result):
    """Each suite's outcomes, from the JUnit file that wheelgrid writes."""
    found = {}
    for suite in ElementTree.parse(result.record_file().with_name("junit.xml")).iter("testsuite"):
        found[suite.get("name")] = outcomes = {}
        for case in suite:
            folder, name = case.get("classname"), junit_name(case.get("name"))
            kinds = [{"failure": "failed"}.get(child.tag, child.tag) for child in case if child.tag != "properties"]
            is_script = case.get("name").endswith(".py")
            outcomes[name if is_script else f"{folder}.{name}"] = kinds[0] if kinds else "passed"
    return found


def compare(result, plain, suites):
    ours = outcomes_in(result)
    for name, suite in suites.items():
        assert "passed" in ours[name].values()
        assert (name, ours[name]) == (name, plain.outcomes(suite))


def test_sound_suites_have_the_outcomes_of_plain_pytest(awkward, package_index, index):
    result = awkward.configure(test={"suites": SOUND}).wheelgrid("run")
    compare(result, Plain(awkward, result.wheel(), [package_index, index.folder]), SOUND)
    assert "space.plots was not imported as by a user: it needs plotter" in result.text
    warnings = [warning for suite in result.record()["suites"].values() for warning in suite["warnings"]]
    assert warnings == ["scripts/test_registers.py defines tests, and seems to run none of them as a script"]
    assert f"Warning in suite scripts: {warnings[0]}" in result.out


def test_so_have_they_under_pytest_6(awkward, pinned_index, index):
    wheel = awkward.wheelgrid("build").wheel()
    old = pinned_index(REPOSITORY / "requirements/awkward.txt")
    awkward.runner["index"] = old.as_uri()
    result = awkward.configure(test={"suites": UNDER_PYTEST_6}).wheelgrid("test", "--wheel", wheel)
    assert "pytest-6.2.5" in result.log("test")
    compare(result, Plain(awkward, wheel, [old, index.folder], ["freezegun", "pyfakefs"]), UNDER_PYTEST_6)


def test_their_broken_twins_stay_red(awkward):
    fails = "def test_fails():\n    assert 1 == 2\n"
    crashes_at_exit = "import atexit, ctypes\ndef test_a():\n    atexit.register(ctypes.string_at, 0)\n"
    exits_badly = "import atexit, os\ndef test_a():\n    atexit.register(os._exit, 3)\n"
    flaky = "def test_b():\n    assert os.path.exists('tried') or open('tried', 'w').close()\n"
    replaced = (awkward.root / "sound/test_replaces.py").read_text().replace("== 42", "== 41", 1)
    by_path = "import tiny\ntiny.__path__.insert(0, 'tiny')\nimport tiny.lazy\n" + PASSES
    never_loads = "import contextlib\nwith contextlib.suppress(ImportError):\n    import tiny._moody\n" + PASSES
    leans = "from tiny import lazy\ndef test_a():\n    lazy.load('unshipped')\n"
    twins = {
        "crashes": ({"test_a.py": crashes_at_exit}, {"workers": 2}, "worker crashed by SIGSEGV, outside any test"),
        "exits": ({"test_a.py": exits_badly}, {"command": "pytest -n 1 exits --junitxml={junit}"}, "with code 3"),
        "retried": ({"test_a.py": f"import os\n{crashes_at_exit}{flaky}"}, {"retries": 1}, "crashed by SIGSEGV"),
        "replaced": ({"test_a.py": replaced}, {}, "(and 10 more)\nreplaced/test_a.py:38: assert 42 == 41"),
        "bypath": ({"test_a.py": by_path}, {}, "imported tiny.lazy from the checkout (tiny/lazy.py)"),
        "refuses": ({"test_a.py": never_loads}, {"env": {"MOOD": "refuses"}}, "without it: ImportError: not today"),
        "leans": ({"test_a.py": leans, "__init__.py": ""}, {}, "No module named 'unshipped' in the wheel"),
        "loop": (
            {"test_a.py": PASSES + fails, "conftest.py": (awkward.root / "hooks/conftest.py").read_text()},
            {"env": {"OWN_LOOP": "1"}},
            "loop/test_a.py::test_fails failed",
        ),
        "extra": ({"test_a.py": PASSES}, {"imports": ["space.plots"]}, "imports plotter, but does not require it"),
    }
    impatient = "from xdist.workermanage import NodeManager\nNodeManager.EXIT_TIMEOUT = 0.5\n"
    lingers = "import atexit, time\ndef test_a():\n    atexit.register(time.sleep, 9999)\n"
    slow = {"test_a.py": lingers, "conftest.py": impatient}, {"args": ["-n", "1"]}
    _, suites = run_suites(awkward, {name: (files, keys) for name, (files, keys, _) in twins.items()} | {"slow": slow})
    assert suites["slow"]["status"] == "passed"
    assert suites["slow"]["warnings"] == ["pytest-xdist killed a worker that took too long to exit after its tests"]
    for name, (_, _, words) in twins.items():
        assert (name, suites[name]["status"]) == (name, "failed")
        assert words in suites[name]["reason"]
