"""An index with an alias, and a shared cache, as each release published them."""

import pytest
from steps.publish.runs import CELL, QUICK, commit, make_run, wheel_name
from steps.publish.visitor import whole_wheels
from support.project import REPOSITORY

from wheelgrid.base.errors import PublishRefusedError
from wheelgrid.model.records import CellRecord, Lock
from wheelgrid.storage.published import fetch_last_published

FORMATS = REPOSITORY / "tests/formats"
WHEEL = FORMATS / "index-1/simple/demo-ops" / wheel_name()
SETTINGS = {"package": {"inputs": ["ops/"]}, "build": {"gpu-archs": ["9.0"]}}


def fill(server, folder, root=""):
    for path in filter(lambda path: path.is_file(), (FORMATS / folder).rglob("*")):
        key = f"{root}{path.relative_to(FORMATS / folder)}"
        for name in {key, key.removesuffix("index.html")}:
            server.store(name, path.read_bytes())


@pytest.fixture
def frozen(server, checkout):
    """The published record. The bucket holds what it held then, and the checkout is at its commit."""
    fill(server, "index-1")
    fill(server, "cache-1", "cache/")
    record = CellRecord.read(WHEEL.with_name(f"{WHEEL.name}.cell.json"))
    assert commit(checkout, files={"ops/kernel.cu": "1"}) == record.commit
    return record


def test_they_open_and_a_new_push_carries_them_on(frozen, checkout, place, server, tmp_path):
    commit(checkout, 1_700_000_100, {"ops/kernel.cu": "2"})
    run = make_run(checkout, place, "2.0", latest="latest/", cache=True)
    (run.wheel.parent / "objects.tar").write_text("newer")

    def read():
        last = fetch_last_published(run.plan.publications[0], run.plan.cells[0], {}, tmp_path, backoff=QUICK)
        assert last.with_name(f"{last.name}.cell.json").is_file()
        assert run.cache.fetch_wheel(frozen.wheel.key, tmp_path / "cached") == frozen.wheel
        assert run.cache.fetch_objects(CELL, tmp_path / "objects.tar")
        return last.read_bytes(), (tmp_path / "objects.tar").read_text()

    assert read() == (WHEEL.read_bytes(), "objects of release 0.1")
    run.publish()
    assert read() == (run.wheel.read_bytes(), "newer")
    assert whole_wheels(place) == {wheel_name(), wheel_name("2.0")}
    assert not [key for key in server.objects if frozen.commit in key]


def test_a_rebuild_is_judged_by_the_old_record_its_lock_and_git(frozen, checkout, place, server):
    lock = WHEEL.with_name(f"{WHEEL.name}.lock.json").read_text()

    def publish(settings=SETTINGS, lock=lock):
        run = make_run(checkout, place, latest="latest/", content="rebuilt", settings=settings)
        Lock.from_json(lock, "").write(run.folder.lock_file)
        run.change_record(lock_sha256=run.folder.lock_sha256())
        return run.publish()

    commit(checkout, 1_700_000_100, {"NOTES": ""})
    assert publish().written == ()
    assert whole_wheels(place, "latest/demo-ops/") == {wheel_name()}
    assert server.objects[f"simple/demo-ops/{wheel_name()}"].data == WHEEL.read_bytes()
    with pytest.raises(PublishRefusedError, match=r"differ: build dependencies, build\.gpu-archs\."):
        publish(SETTINGS | {"build": {}}, lock.replace("1" * 64, "2" * 64))
    with pytest.raises(PublishRefusedError, match=r"differ: commit\."):
        publish(SETTINGS | {"package": {}})
    commit(checkout, 1_700_000_200, {"ops/kernel.cu": "2"})
    with pytest.raises(PublishRefusedError, match=r"differ: package\.inputs\."):
        publish()


def test_what_the_second_release_published_is_carried_on(checkout, place, server, tmp_path):
    fill(server, "2-bucket")
    (stored,) = FORMATS.glob("2-bucket/simple/tiny/*.cell.json")
    record = CellRecord.read(stored)
    commit(checkout, record.source.commit_time + 100)
    run = make_run(checkout, place, "2.0", cells=[record.id], package="tiny", latest="latest/", cache=True)
    assert run.cache.fetch_wheel(record.wheel.key, tmp_path / "cached") == record.wheel
    assert run.cache.fetch_objects(record.id, tmp_path / "objects.tar")
    assert whole_wheels(place, "latest/tiny/") == {record.wheel.name}
    run.publish()
    assert whole_wheels(place, "simple/tiny/") == {record.wheel.name, run.wheel.name}
    assert whole_wheels(place, "latest/tiny/") == {run.wheel.name}
