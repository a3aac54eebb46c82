import pytest
from support.project import PROJECTS, PYTHON


@pytest.fixture
def plain(blank):
    """tests/projects/plain, committed, with one CPU cell."""
    blank.copy_from(PROJECTS / "plain")
    blank.configure(matrix={"cuda": ["cpu"], "python": [PYTHON]}, test={"paths": ["tests"], "gpus": 0}).commit()
    return blank
