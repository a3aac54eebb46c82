"""A project that clears its environment, and may run its tests in a loop of its own."""

import os

import pytest
from _pytest.runner import runtestprotocol

for name in [name for name in os.environ if name.startswith("WHEELGRID")]:
    del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if "OWN_LOOP" not in os.environ:
        return None
    for item in session.items:
        runtestprotocol(item)
    return True
