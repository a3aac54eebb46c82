import json

import pytest
from support.project import OTHER_PYTHON, PUSH, PYTHON
from support.wheels import make_framework

pytestmark = pytest.mark.shared_wheel
PR = ("--event", "pr")
LAST_GOOD = ("--lock", "last-good")


def locked_versions(result):
    return {cell["framework"]["version"] for cell in result.read("lock.json")["cells"].values()}


def test_pull_requests_outlive_a_bad_nightly_and_learn_what_is_to_blame(project, index, tmp_path):
    kept = tmp_path / "history/last-good.json"
    assert "No green run has left a lock yet" in project.wheelgrid("run", *PR, *LAST_GOOD).text
    assert not kept.exists()
    green = project.wheelgrid("nightly")
    assert kept.read_bytes() == (green.folder / "lock.json").read_bytes()
    make_framework(index.folder, "2.0", header="#error the nightly broke\n")

    assert locked_versions(project.wheelgrid("run", *PR, *LAST_GOOD)) == {"1.0"}
    assert "The nightly is to blame" in project.wheelgrid("run", *PR, "--blame", code=1).out

    project.write({"csrc/module.c": "#error the change broke\n"}).commit()
    both = project.wheelgrid("run", *PR, "--blame", "--json", code=1)
    (verdict,) = both.json["blame"].values()
    assert verdict.startswith("The change is to blame: it also fails on the last good tinyfw 1.0.")
    assert "this already is the last good" in project.wheelgrid("run", *PR, *LAST_GOOD, "--blame", code=1).out
    assert "A push reads nothing" in project.wheelgrid("lock", *PUSH, *LAST_GOOD, code=2).err

    project.configure(framework={"version": ">=2"}).commit()
    newer = project.wheelgrid("lock", *PR, *LAST_GOOD)
    assert (locked_versions(newer), "no fitting framework" in newer.text) == ({"2.0"}, True)
    project.configure(framework={"version": ">=1"}, matrix={"python": [PYTHON, OTHER_PYTHON]}).commit()
    assert "no fitting framework" in project.wheelgrid("lock", *PR, *LAST_GOOD).text
    assert kept.read_bytes() == (green.folder / "lock.json").read_bytes()


def test_a_green_run_takes_no_cell_out_of_the_lock_and_needs_no_history(project, tmp_path):
    kept = tmp_path / "history/last-good.json"
    kept.parent.mkdir()
    kept.write_text(wider := json.dumps({"format": 1, "cells": {"cu130-py312-x86_64": {}}}))
    folder = project.wheelgrid("run").folder
    assert kept.read_text() == wider
    unwritable = project.wheelgrid("run", folder=folder, env={"WHEELGRID_HISTORY": str(kept / "below-a-file")})
    assert "The lock was not kept" in unwritable.text
