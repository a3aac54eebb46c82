import datetime
import pathlib

import freezegun
import pytest
from tiny import lazy


@pytest.fixture(scope="module", autouse=True)
def frozen():
    with freezegun.freeze_time("2001-01-01"):
        yield


@pytest.mark.parametrize("number", [1, 2])
def test_on_fake_files_at_a_fake_time(fs_module, number):
    pathlib.Path(f"/file-{number}").write_text("fake")
    assert (datetime.date.today().year, lazy.load("tiny._moody").__name__) == (2001, "tiny._moody")
