import subprocess
import sys

import pytest

# A collection in the middle of a parse lets another thread run, as any finalizer may.
SIDE_BY_SIDE = """
import gc, pathlib, sys, time
from concurrent.futures import ThreadPoolExecutor
from wheelgrid.base.imports import parse
from wheelgrid.inside.test.scripts import _never_calls_its_tests
from wheelgrid.steps.audit.readers.script import read_script

path = pathlib.Path(sys.argv[1])
source = path.read_bytes()
readers = [{}]

def read(depth, reader):
    return read(depth - 1, reader) if depth else reader()

gc.callbacks.append(lambda *_: time.sleep(0.0005))
gc.set_threshold(50)
with ThreadPoolExecutor(4) as pool:
    print(len(list(pool.map(read, range(12), readers * 12))))
"""


@pytest.mark.parametrize(
    "readers",
    [
        "lambda: parse(source), lambda: read_script(source, 'a.py', None)",
        "lambda: _never_calls_its_tests(path)",
    ],
    ids=["on the host", "in a job"],
)
def test_threads_can_parse_python_at_once(tmp_path, readers):
    (tmp_path / "a.py").write_text("x = [[[f(1)]]]\n" * 8)
    command = [sys.executable, "-c", SIDE_BY_SIDE.format(readers), tmp_path / "a.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("12\n", "")
