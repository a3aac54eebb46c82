"""Every test and every process must be accounted for, whatever command runs them."""

import re
import subprocess
import sys

import pytest
from support.suites import PASSES, counts, run_suites

pytestmark = pytest.mark.shared_wheel
FAILS = "def test_fails():\n    assert 1 == 2\n"
UNIT = "import os, unittest\nclass T(unittest.TestCase):\n    {}\nif __name__ == '__main__':\n    unittest.main({})\n"
WAITS = "import time\nopen('waiting', 'w').close()\ntime.sleep(9999)\n"
UNTIL_IT_WAITS = "until [ -e waiting ]; do sleep 0.05; done"
SCRIPT = {"command": "python {file}", "isolate": "file"}


def report(*cases):
    return f"""echo '<testsuite>{"".join(f"<testcase {case}" for case in cases)}</testsuite>' > {{junit}}"""


def test_a_commands_report_cannot_hide_a_test(project):
    loop = "for f in {}/test_*.py; do pytest $f --junitxml={{junit}} || true; done"
    good, bad = report('name="good"/>'), report('name="bad"><failure message="no"/></testcase>')
    _, suites = run_suites(
        project,
        {
            "loop": ({"test_a.py": FAILS, "test_b.py": PASSES}, {"command": loop.format("loop")}),
            "sound": ({"test_a.py": PASSES, "test_b.py": PASSES}, {"command": loop.format("sound")}),
            "native": ({"x": ""}, {"command": f"{bad}; {good}"}),
            "gtest": ({"x": ""}, {"command": report('name="a" status="notrun"/>', 'name="b" status="run"/>')}),
            "ctest": ({"x": ""}, {"command": report('name="a" status="fail"/>', 'name="b" status="run"/>')}),
            "behind": (
                {"conftest.py": WAITS, "test_a.py": FAILS},
                {"command": f"pytest behind & {UNTIL_IT_WAITS}; {good}"},
            ),
            "exits": (
                {"conftest.py": "import os\nos._exit(0)\n", "test_a.py": FAILS},
                {"command": f"pytest exits; {good}"},
            ),
        },
    )
    assert {name: (suite["status"], counts(suite)) for name, suite in suites.items()} == {
        "loop": ("failed", {"passed": 1, "failed": 1}),
        "sound": ("passed", {"passed": 2}),
        "native": ("failed", {"passed": 1, "failed": 1}),
        "gtest": ("passed", {"passed": 1, "skipped": 1}),
        "ctest": ("failed", {"passed": 1, "failed": 1}),
        "behind": ("failed", {"passed": 1}),
        "exits": ("failed", {"passed": 1}),
    }
    assert re.match(r"The command ended while `.*pytest behind` was still running", suites["behind"]["reason"])
    assert suites["exits"]["reason"].startswith("pytest ended before it had collected the tests.")


def test_under_isolate_pytest_chooses_the_files_and_each_gives_an_account(project):
    project.write({"pytest.ini": "[pytest]\npython_files = test_*.py check_*.py\n"})
    quits = "import os, sys\nif any(word.endswith('test_b.py') for word in sys.argv):\n    os._exit(0)\n"
    isolate = {"isolate": "file"}
    _, suites = run_suites(
        project,
        {
            "named": ({"check_a.py": FAILS, "test_b.py": PASSES, "helper.py": FAILS}, isolate),
            "quits": ({"test_a.py": PASSES, "sub/conftest.py": quits, "sub/test_b.py": FAILS}, isolate),
            "glob": ({"check_a.py": PASSES, "helper.py": FAILS}, {"paths": ["glob/*.py"]}),
            "left": ({"test_a.py": PASSES, "slow/test_b.py": FAILS}, {"exclude": ["left/slow/**"]}),
            "out": ({"test_a.py": PASSES, "slow/test_b.py": FAILS}, {"exclude": ["out/slow"], **isolate}),
        },
    )
    assert (suites["named"]["failed_tests"], counts(suites["named"])["passed"]) == (["named/check_a.py::test_fails"], 1)
    assert suites["quits"]["reason"].startswith("pytest ended before it had collected quits/sub/test_b.py.")
    assert [(suites[n]["status"], counts(suites[n])) for n in ("glob", "left", "out")] == [
        ("passed", {"passed": 1})
    ] * 3


def test_a_script_is_one_test_and_must_have_run_what_it_defines(project):
    passing, failing = "def test_a(self): pass", "def test_a(self): self.assertEqual(1, 2)"
    files = {
        "test_plain.py": "assert 1 + 1 == 2\n",
        "test_unit.py": UNIT.format(passing, ""),
        "test_calls.py": PASSES + "test_passes()\n",
        "test_skips.py": UNIT.format("def test_a(self): self.skipTest('later')", ""),
        "test_none.py": UNIT.format("pass", "exit=False"),
        "test_swallows.py": UNIT.format(failing, "exit=False"),
        "test_forgets.py": FAILS + "import pytest\nif __name__ == '__main__':\n    pytest.main([__file__])\n",
        "test_no_main.py": FAILS,
        "test_exits.py": "import sys\nsys.exit('the loss is NaN')\n",
    }
    result, suites = run_suites(project, {"s": (files, SCRIPT)})
    assert counts(suites["s"]) == {"passed": 3, "skipped": 1, "failed": 5}
    junit = result.record_file().with_name("junit.xml").read_text()
    for words in ("counted no test", "1 != 2 (in test_a)", "assert 1 == 2", "runs none of them", "the loss is NaN"):
        assert words in junit


def test_a_failed_rank_is_named_once_and_every_ranks_log_is_kept(project):
    launch = "mkdir -p log; for r in 0 1; do RANK=$r python {file} >log/rank.$r 2>&1 || code=1; done; exit $code"
    says = "print('hello from', os.environ['RANK'], os.environ['MY_TOKEN'])"
    test = f"def test_a(self):\n        {says}\n        self.assertEqual(os.environ['RANK'], '0')"
    project.runner["env"] = {"MY_TOKEN": "a-long-secret"}
    keys = {**SCRIPT, "command": launch, "artifacts": ["log/**"]}
    result, suites = run_suites(project, {"s": ({"test_a.py": UNIT.format(test, "")}, keys)})
    assert counts(suites["s"]) == {"failed": 1}
    assert result.cause().startswith("s/test_a.py failed on rank 1\ns/test_a.py:5: AssertionError: '1' != '0'")
    assert "hello from 0" in result.log("test") and "hello from 1" in result.log("test")
    merged = project.wheelgrid("report", "--from", result.folder)
    kept = (merged.record_file().parent / "artifacts/s/log/rank.1").read_text()
    assert "hello from 1 ***" in kept and "a-long-secret" not in kept


def test_memory_does_not_grow_with_a_log(project):
    prints = "import os\nfor _ in range(150):\n    os.write(1, (b'x' * 999 + b'\\n') * 1000)\n"
    project.write({"tests/test_answer.py": prints}).configure(test=SCRIPT)
    folder = project.wheelgrid("build").folder
    command = [sys.executable, "-m", "wheelgrid", "test", "--runtime", "host", "--run-dir", folder]
    # From a small process, since a child starts with its parent's peak.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1)[2])"
    output = subprocess.check_output(
        [sys.executable, "-c", measure, *command], cwd=project.root, env=project.environment()
    )
    (log,) = folder.glob("cells/*/test.log")
    assert log.stat().st_size > 150e6 and int(output.split()[-1]) < 150_000
    log.unlink()


def test_a_script_fails_even_where_its_exit_code_is_lost(project):
    itself = "import subprocess, sys\nif not sys.argv[1:]:\n    subprocess.run([sys.executable, __file__, 'x'])\n"
    sound = {
        "test_plain.py": "import sys\nsys.exit(0)\n",
        "test_leaves.py": "import os\nos._exit(0)\n",
        "test_hands_over.py": "import os\nos.execv('/bin/true', ['true'])\n",
        "test_expects_a_failure.py": f"{itself}else:\n    assert False\n",
        "test_catches.py": "import sys\ntry:\n    sys.exit(2)\nexcept SystemExit:\n    pass\n",
    }
    broken = {
        "test_asserts.py": "assert 1 == 2\n",
        "test_crashes.py": "import os\nos.abort()\n",
        "test_quits_in_c.py": "import ctypes\nctypes.CDLL(None).exit(0)\nassert 1 == 2\n",
        "test_wraps_around.py": "import os, sys\nsys.exit(os.system('false'))\n",
        "test_async.py": f"async {FAILS}",
    }
    _, suites = run_suites(
        project,
        {
            "waits": (sound | broken, {**SCRIPT, "command": "python {file} & wait"}),
            "behind": ({"test_a.py": WAITS}, {**SCRIPT, "command": f"python {{file}} & {UNTIL_IT_WAITS}"}),
            "optimized": ({"test_a.py": "assert 1 == 2\n"}, {**SCRIPT, "env": {"PYTHONOPTIMIZE": "1"}}),
        },
    )
    assert suites["waits"]["failed_tests"] == sorted(f"waits/{name}" for name in broken)
    assert suites["behind"]["reason"].endswith("it was cut short, or the command did not wait for it")
    assert "ignores assert" in suites["optimized"]["reason"]


def test_a_failure_in_a_subtest_or_a_teardown_counts(project):
    parts = "def test_a(self):\n        with self.subTest(): self.fail()"
    late = "import pytest\n@pytest.fixture(scope='session', autouse=True)\ndef late():\n    yield\n    assert False\n"
    forgives = "def pytest_sessionfinish(session):\n    session.exitstatus = 0\n"
    _, suites = run_suites(
        project,
        {
            "parts": ({"test_a.py": UNIT.format(parts, ""), "conftest.py": forgives}, {}),
            "late": ({"test_a.py": PASSES, "conftest.py": late + forgives}, {}),
        },
    )
    assert [counts(suite) for suite in suites.values()] == [{"failed": 1}] * 2
