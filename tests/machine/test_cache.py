import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.project import wait_until
from support.wheels import make_framework, sha256

from wheelgrid.base.errors import CellError, ConfigError, InfrastructureError, StoppedError
from wheelgrid.machine.cache import gc
from wheelgrid.machine.cache.downloads import GoneError, fetch, fetch_current
from wheelgrid.machine.cache.gc import trim
from wheelgrid.machine.cache.store import Cache, cache_root
from wheelgrid.machine.waiting import Waiter
from wheelgrid.model.runfolder import RunFolder


@pytest.fixture
def cache(tmp_path):
    return Cache.for_event(tmp_path / "cache", "local")


@pytest.fixture
def own_machine(machine, cache):
    return replace(machine, cache=cache)


def fill_with(content):
    return lambda entry: (entry / "file").write_bytes(content)


def test_a_download_resumes_after_each_broken_connection(own_machine, index):
    wheel = make_framework(index.folder, "2.0", files={"tinyfw/big": os.urandom(1_000_000)})
    index.break_after = 4 << 16
    path = fetch(own_machine, index.url + wheel.name, wheel.name, sha256(wheel))
    assert path.read_bytes() == wheel.read_bytes()
    # The server counts after it has sent.
    wait_until(lambda: index.bytes_sent >= wheel.stat().st_size, 10)
    assert index.bytes_sent == wheel.stat().st_size
    wheel.unlink()
    assert fetch(own_machine, index.url + wheel.name, wheel.name, sha256(path)) == path


def test_a_download_that_makes_no_progress_gives_up_and_a_gone_one_is_named(own_machine, index):
    (wheel,) = index.folder.glob("*.whl")
    index.break_after = 0
    with pytest.raises(InfrastructureError, match="keeps breaking off"):
        fetch(own_machine, index.url + wheel.name, wheel.name, sha256(wheel))
    with pytest.raises(GoneError, match=r"gone\.whl is not at"):
        fetch(own_machine, index.url + "gone.whl", "gone.whl", "0" * 64)


def test_a_mutable_address_is_downloaded_again_only_when_it_changes(own_machine, index):
    (wheel,) = index.folder.glob("*.whl")
    first = fetch_current(own_machine, index.url + wheel.name, wheel.name)
    index.break_after = 0
    assert fetch_current(own_machine, index.url + wheel.name, wheel.name) == first
    index.break_after = None
    make_framework(index.folder, header="other")
    assert fetch_current(own_machine, index.url + wheel.name, wheel.name)[1] == sha256(wheel) != first[1]


def test_a_mutable_address_is_not_fetched_while_another_run_fetches_it(own_machine, index):
    (wheel,) = index.folder.glob("*.whl")
    hasty = replace(own_machine, cache=replace(own_machine.cache, waiter=Waiter(limit=0)))
    refusals = []

    class Meanwhile(list):
        def append(self, request):
            index.requests = []
            try:
                fetch_current(hasty, index.url + wheel.name, wheel.name)
            except InfrastructureError as error:
                refusals.append(error.problem)

    index.requests = Meanwhile()
    fetch_current(own_machine, index.url + wheel.name, wheel.name)
    assert [text[:15] for text in refusals] == ["Gave up waiting"]


@pytest.mark.parametrize("damage", ["edit", "remove", "unseal", "garble"])
def test_a_damaged_entry_is_made_again(cache, damage):
    entry = cache.obtain("wheels", "key", fill_with(b"good"))
    if damage == "edit":
        (entry / "file").write_bytes(b"evil")
        os.utime(entry / "file", (1, 1))
    elif damage == "garble":
        (entry / ".sealed.json").write_text('{"files": 3')
    else:
        (entry / ("file" if damage == "remove" else ".sealed.json")).unlink()
    assert (cache.obtain("wheels", "key", fill_with(b"anew")) / "file").read_bytes() == b"anew"


def test_a_full_disk_leaves_no_entry_behind(cache):
    def fill(entry):
        (entry / "file").symlink_to("/dev/full")
        (entry / "file").write_bytes(b"x")

    with pytest.raises(OSError, match="No space left"):
        cache.obtain("wheels", "key", fill)
    assert not list(cache.folder("wheels").iterdir())


def test_an_entry_is_made_once_however_many_ask(cache, monkeypatch):
    """Whoever makes it goes on only once each of the others is waiting, or is making it too."""
    arrived, made, sleep = set(), [], Waiter.sleep

    def waiting(waiter, seconds):
        arrived.add(threading.get_ident())
        sleep(waiter, seconds)

    def fill(entry):
        made.append(entry)
        arrived.add(threading.get_ident())
        wait_until(lambda: len(arrived) == 8)

    monkeypatch.setattr(Waiter, "sleep", waiting)
    with ThreadPoolExecutor(8) as pool:
        entries = set(pool.map(lambda _: cache.obtain("wheels", "key", fill), range(8)))
    assert made == list(entries)


def test_a_wait_for_another_runs_work_ends_at_an_interrupt_and_at_its_limit(cache):
    interrupted = threading.Event()
    interrupted.set()
    with cache.lock("building"):
        with pytest.raises(StoppedError), replace(cache, waiter=Waiter(interrupted)).lock("building"):
            pass
        with (
            pytest.raises(InfrastructureError, match="Gave up waiting"),
            replace(cache, waiter=Waiter(limit=0)).lock("building"),
        ):
            pass


def test_gc_spares_a_run_folder_in_use_and_the_latest(cache):
    folders = [cache.root / "runs/checkout" / name for name in ("1-latest", "2-in-use", "3-idle", "4-newest")]
    for folder in folders:
        folder.mkdir(parents=True)
        old_file(folder / "plan.json", 1)
        os.utime(folder, (1, 1))
    folders[0].with_name("latest").write_text(str(folders[0]))
    RunFolder(folders[1]).hold()
    trim(cache.root, 0)
    assert [folder.exists() for folder in folders] == [True, True, False, True]


def test_gc_spares_an_entry_that_a_run_finds_while_gc_is_at_work(cache, monkeypatch):
    entry = cache.obtain("wheels", "key", lambda entry: old_file(entry / "file", 1))
    for path in (entry / ".sealed.json", entry):
        os.utime(path, (1, 1))
    measure = gc._measure
    monkeypatch.setattr(gc, "_measure", lambda path: (measure(path), cache.find("wheels", "key"))[0])
    trim(cache.root, 0)
    assert cache.find("wheels", "key")


def test_a_user_with_no_home_is_told_what_to_set(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(ConfigError, match="Set WHEELGRID_CACHE"):
        cache_root({})


@pytest.mark.parametrize("event", ["pr", "schedule", "local"])
def test_a_push_reads_nothing_that_another_event_wrote(tmp_path, event):
    other, push = Cache.for_event(tmp_path, event), Cache.for_event(tmp_path, "push")
    other.obtain("wheels", "theirs", fill_with(b""))
    other.remember("fact", 1)
    push.obtain("wheels", "ours", fill_with(b""))
    assert (push.find("wheels", "theirs"), push.recall("fact")) == (None, None)
    assert other.find("wheels", "ours")


def test_gc_takes_the_least_recently_used_and_spares_what_a_live_run_uses(cache):
    for age, key in enumerate(("new", "middle", "old")):
        entry = cache.obtain("wheels", key, lambda entry, age=age: old_file(entry / "file", 1000 - age))
        for path in (entry / ".sealed.json", entry):
            os.utime(path, (1000 - age, 1000 - age))
    old_file(cache.folder("work") / "left-by-a-kill", 1)
    assert trim(cache.root, 250_000).left <= 250_000
    assert sorted(path.name for path in cache.root.glob("open/w*/*")) == ["middle", "new"]
    with cache.in_use():
        cache.find("wheels", "middle")
        trim(cache.root, 0)
        assert [path.name for path in cache.root.glob("open/w*/*")] == ["middle"]


def old_file(path, moment):
    path.write_bytes(bytes(100_000))
    os.utime(path, (moment, moment))


def test_gc_leaves_a_scratch_folder_that_is_in_use(cache):
    with cache.scratch() as folder:
        time.sleep(0.05)
        trim(cache.root, 0)
        assert folder.is_dir()


def test_any_failure_on_a_full_disk_is_the_disks(cache, monkeypatch):
    with pytest.raises(CellError), cache.scratch():
        raise CellError("could not write")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(InfrastructureError, match="The disk is full"), cache.scratch():
        raise CellError("could not write")
