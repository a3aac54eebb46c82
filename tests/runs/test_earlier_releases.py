"""Files that each release wrote, in tests/formats/N-*: they open whole, replay, and are carried on."""

import json
import shutil

import pytest
from support.project import REPOSITORY, git

from wheelgrid.model.records import CellRecord, Lock
from wheelgrid.packages.download import download_dependency

FORMATS = REPOSITORY / "tests" / "formats"
# The second has a file that compile rules 2 gave a stand-in for the bindings, and a kernel that needs their seed.
RECORDS = {
    "1": ("1-replay/cell.json", "1-replay/lock.json"),
    "2": ("2/cells/cu130-py311-x86_64-good/cell.json", "2/lock.json"),
}


@pytest.mark.parametrize("release", RECORDS)
def test_a_record_replays_to_the_same_bytes(blank, engine, machine, release):
    frozen = FORMATS / f"{release}-replay"
    record, lock = (FORMATS / name for name in RECORDS[release])
    # Its index is long gone. The framework lies beside it, and the default index has the same bytes of the rest.
    cell = Lock.read(lock).cells[CellRecord.read(record).id]
    for pin in (cell.framework, *cell.build.packages, *cell.suites["default"].packages):
        download_dependency(machine, pin.changed(url=(frozen / pin.filename).as_uri()))
    git(blank.root.parent, "clone", "-q", "-b", "main", frozen / "checkout.bundle", blank.root)
    blank.runtime = "docker"
    answer = blank.wheelgrid("repro", record, "--json").json
    assert (answer["same_outcome"], answer["same_bytes"]) == (True, True)


@pytest.mark.parametrize(("release", "flavors"), [("1", {}), ("2", {"flavor": ["bad"]})])
def test_a_history_is_carried_on(project, tmp_path, release, flavors):
    shutil.copytree(FORMATS / f"{release}-history", tmp_path / "history")
    before = json.loads((tmp_path / "history/history.json").read_text())["nights"]
    matrix = {"cuda": ["cu130"], "python": ["3.11"], **flavors}
    project.configure(matrix=matrix, build={"gpu-archs": ["8.0"]}).commit()
    assert "Fixed: cu130-py311-x86_64" in project.wheelgrid("nightly", folder=None).out
    for night in before:
        night["cells"] = {name: {"size": None, "kernels": None} | cell for name, cell in night["cells"].items()}
    assert json.loads((tmp_path / "history/history.json").read_text())["nights"][:-1] == before


@pytest.mark.parametrize("release", RECORDS)
def test_a_pin_file_still_pins(project, release):
    pins = FORMATS / f"{release}-pins/wheelgrid.images.json"
    ((tag, digest),) = json.loads(pins.read_text())["images"].items()
    shutil.copy(pins, project.root)
    assert project.configure(build={"image": tag}).wheelgrid("plan", "--json").json["image_pins"] == {tag: digest}
