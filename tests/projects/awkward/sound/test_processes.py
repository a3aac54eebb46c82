import multiprocessing
import os
import pickle
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FAILS = "def test_fails():\n    assert False\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_worker_dies(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(tiny.answer).result() == 42
        with pytest.raises(BrokenProcessPool):
            pool.submit(os._exit, 1).result()


@pytest.mark.parametrize("function", [os._exit, os.execv, sys.exit], ids=["_exit", "execv", "exit"])
def test_a_built_in_function_is_itself(function):
    holder = type("Holder", (), {"function": function})
    assert pickle.loads(pickle.dumps(function)) is holder().function


def test_forks():
    if not (child := os.fork()):
        os._exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_raises_the_limit_on_core_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (int(os.environ["CORE_LIMIT"]), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (soft, hard))


def test_starts_a_pytest_that_is_meant_to_fail(tmp_path):
    (tmp_path / "test_child.py").write_text(FAILS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_CURRENT")}
    assert subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=env).returncode == 1


def test_runs_a_pytest_in_this_process(tmp_path):
    (tmp_path / "test_nested.py").write_text(FAILS)
    assert pytest.main([str(tmp_path), "-p", "no:cacheprovider", "-p", "no:faulthandler"]) == 1
