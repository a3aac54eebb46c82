"""Each replacement lasts for a whole class, and so while pytest reports a test."""

import contextlib
import os
import pathlib
import shutil
import sys
import tempfile
from unittest import mock

import pytest
import tiny

REPLACEMENTS = {
    "environ": lambda: mock.patch.dict(os.environ, clear=True),
    "open": lambda: mock.patch("builtins.open", mock.mock_open(read_data="")),
    "os.open": lambda: mock.patch("os.open", side_effect=PermissionError),
    "os.write": lambda: mock.patch("os.write", side_effect=PermissionError),
    "clock at 0": lambda: mock.patch.multiple("time", time=lambda: 0.0, monotonic=lambda: 0.0),
    "clock that runs out": lambda: mock.patch("time.time", side_effect=[]),
    "getpid": lambda: mock.patch("os.getpid", return_value=1),
    "json": lambda: mock.patch("json.dumps", return_value="mocked"),
    "relpath": lambda: mock.patch("os.path.relpath", return_value="mocked"),
    "realpath": lambda: mock.patch("os.path.realpath", return_value="/"),
    "modules": lambda: mock.patch.dict(sys.modules, {"json": None, "marshal": None, "ctypes": None}),
}


@pytest.fixture(scope="class", params=REPLACEMENTS)
def replaced(request):
    with REPLACEMENTS[request.param]():
        yield


@pytest.mark.usefixtures("replaced")
class TestWhileReplaced:
    def test_passes(self):
        assert tiny.answer() == 42

    def test_skips(self):
        pytest.skip("later")

    def test_passes_too(self):
        assert tiny.answer() == 42


@pytest.fixture(scope="class")
def gone():
    before, folder = pathlib.Path.cwd(), tempfile.mkdtemp(prefix="gone")
    os.chdir(folder)
    shutil.rmtree(folder)
    yield
    os.chdir(before)


@pytest.mark.usefixtures("gone")
class TestInAFolderThatIsGone:
    @pytest.mark.parametrize("number", [1, 2])
    def test_passes(self, number):
        assert tiny.answer() == 42


def test_closes_stdout():
    with contextlib.redirect_stdout(pathlib.Path(os.devnull).open("w")) as stream:
        stream.close()
    assert stream.closed
