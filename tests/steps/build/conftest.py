import pytest
from support.wheels import make_wheel
from support.wrapper import Wrapper


@pytest.fixture
def wrapper(tmp_path):
    return Wrapper(tmp_path)


@pytest.fixture
def pure_project(project):
    """For what holds of any build: this one only copies a wheel of pure Python, and so starts no compiler."""
    wheel = make_wheel(project.root, "tiny", "1.0", {"tiny/__init__.py": ""}, requires=["tinyfw"])
    project.configure(build={"command": f"cp {wheel.name} {{out}}"}).commit()
    return project
