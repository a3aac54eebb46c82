"""Files that release 0.1 wrote, in tests/formats/1-*: they open whole, replay, and are carried on."""

import json
import shutil

from support.project import REPOSITORY, git

from wheelgrid.model.records import Lock
from wheelgrid.packages.download import download_dependency

FORMATS = REPOSITORY / "tests" / "formats"


def test_a_record_replays_to_the_same_bytes(blank, engine, machine):
    frozen = FORMATS / "1-replay"
    # Its index is long gone. The framework lies beside it, and the default index has the same bytes of the rest.
    (cell,) = Lock.read(frozen / "lock.json").cells.values()
    for pin in (cell.framework, *cell.build.packages, *cell.suites["default"].packages):
        download_dependency(machine, pin.changed(url=(frozen / pin.filename).as_uri()))
    git(blank.root.parent, "clone", "-q", "-b", "main", frozen / "checkout.bundle", blank.root)
    blank.runtime = "docker"
    answer = blank.wheelgrid("repro", frozen / "cell.json", "--json").json
    assert (answer["same_outcome"], answer["same_bytes"]) == (True, True)


def test_a_history_is_carried_on(project, tmp_path):
    shutil.copytree(FORMATS / "1-history", tmp_path / "history")
    before = json.loads((tmp_path / "history/history.json").read_text())["nights"]
    project.configure(matrix={"cuda": ["cu130"], "python": ["3.11"]}, build={"gpu-archs": ["8.0"]}).commit()
    assert "Fixed: cu130-py311-x86_64" in project.wheelgrid("nightly", folder=None).out
    for cell in (cell for night in before for cell in night["cells"].values()):
        cell.update(size=None, kernels=None)
    assert json.loads((tmp_path / "history/history.json").read_text())["nights"][:-1] == before


def test_a_pin_file_still_pins(project):
    ((tag, digest),) = json.loads((FORMATS / "1-pins/wheelgrid.images.json").read_text())["images"].items()
    shutil.copy(FORMATS / "1-pins/wheelgrid.images.json", project.root)
    assert project.configure(build={"image": tag}).wheelgrid("plan", "--json").json["image_pins"] == {tag: digest}
