"""What every kind of bucket must do."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import uv
from steps.publish.runs import CELL, QUICK, clone, commit, make_run, wheel_name
from steps.publish.visitor import copy_of, get, links, whole_wheels

from wheelgrid.base.errors import PublishRefusedError
from wheelgrid.machine.progress import Transfer
from wheelgrid.steps.publish import store
from wheelgrid.storage.published import fetch_last_published

every_kind = pytest.mark.parametrize("server", ["bos", "s3", "folder"], indirect=True)


@pytest.mark.slow
@every_kind
def test_pip_and_uv_install_a_version_with_a_plus(checkout, place, tmp_path):
    make_run(checkout, place, "1.0+cu130", to="{commit}/", latest="latest/", content="published").publish()
    by_commit = f"{make_run(checkout, place).plan.commit}/"
    assert b"1.0%2Bcu130" in get(f"{place.url}{by_commit}demo-ops/index.html")
    assert links(place, "latest/demo-ops/index.html")[wheel_name("1.0+cu130")].requires_python == ">=3.9"
    env = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    installers = {
        "pip": [sys.executable, "-m", "pip", "install", "--no-cache-dir"],
        "uv": [uv.find_uv_bin(), "pip", "install", "--no-config", "--python", sys.executable],
    }
    for name, root in [("pip", "latest/"), ("uv", "latest/"), ("uv", by_commit)]:
        target = tmp_path / name / root
        options = ["--target", target, "--index-url", place.url + root, "demo-ops==1.0+cu130"]
        done = subprocess.run(installers[name] + options, env=env, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        assert "published" in (target / "demo_ops/__init__.py").read_text()


@every_kind
def test_the_same_bytes_again_write_nothing(checkout, place, server):
    run = make_run(checkout, place, latest="latest/", latest_version="0", cache=True)
    (run.wheel.parent / "objects.tar").write_bytes(b"objects")
    rehearsal, first = run.publish(dry_run=True), run.publish()
    writes = server and len(server.writes)
    again = run.publish()
    assert rehearsal.written == first.written == again.unchanged
    assert f"{place.root}simple/demo-ops/{wheel_name()}" in first.written
    assert again.written == first.unchanged == rehearsal.refusals == ()
    assert writes == (server and len(server.writes))


@pytest.mark.parametrize("server", ["bos-no-conditions", "s3", "folder"], indirect=True)
def test_other_bytes_under_a_published_name_are_refused_before_any_write(checkout, place):
    make_run(checkout, place, "1+cu130", content="monday!").publish()
    later = make_run(checkout, place, "1+{cuda}", cells=["cu129-py312-x86_64", CELL], content="tuesday")
    with pytest.raises(PublishRefusedError, match="never overwritten"):
        later.publish()
    assert whole_wheels(place) == {wheel_name("1+cu130")}
    assert get(f"{place.url}simple/demo-ops/{wheel_name('1%2Bcu129')}") is None


@pytest.mark.slow
@every_kind
def test_a_large_wheel_goes_in_parts_with_progress(checkout, place, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(store, "PARTS_AT_ONCE", 2)
    make_run(checkout, place, "0.9", to="old/", latest="latest/", latest_version="0").publish()
    commit(checkout)
    run = make_run(checkout, place, padding=11 << 20, latest="latest/", latest_version="0")
    run.publish()
    assert whole_wheels(place) == {copy_of(place)} == {wheel_name()}
    done = [event.done for event in run.progress if isinstance(event, Transfer)]
    assert done == [0, 5 << 20, 10 << 20, run.wheel.stat().st_size] * 2


@pytest.mark.slow
@pytest.mark.parametrize("server", ["bos", "bos-no-conditions", "s3", "folder"], indirect=True)
def test_five_publishers_at_once_lose_nothing(checkout, place):
    runs = []
    for number in range(5):
        # Each commit claims to be older than its parent, so only ancestry finds the newest.
        commit(checkout, time=1_600_000_000 - number)
        runs.append(make_run(clone(checkout), place, f"1.{number}", latest="latest/", latest_version="0"))
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda run: run.publish(), runs))
    assert whole_wheels(place) == {wheel_name(f"1.{number}") for number in range(5)}
    assert whole_wheels(place, "latest/demo-ops/index.html") == {copy_of(place)} == {wheel_name("1.4")}


@every_kind
def test_a_branch_name_stays_text(checkout, place, tmp_path):
    run = make_run(checkout, place, to='fix/a#b%20c+"<ü>&/', latest="latest/", layout="flat")
    run.publish()
    assert whole_wheels(place, "latest/index.html") == {wheel_name()}
    assert b"a%23b%2520c%2B%22%3C%C3%BC%3E%26" in get(f"{place.url}latest/index.html")
    fetched = fetch_last_published(run.plan.publications[0], run.plan.cells[0], {}, tmp_path, backoff=QUICK)
    assert fetched.read_bytes() == run.wheel.read_bytes()


@every_kind
def test_anyone_reads_the_last_wheel_and_the_cache(checkout, place, server, tmp_path):
    make_run(checkout, place, "2.0").publish()
    run = make_run(checkout, place, "1.9+later", cache=True)
    (run.wheel.parent / "objects.tar").write_bytes(b"objects")
    run.publish()
    before = server and len(server.requests)
    plan, built = run.plan, run.record.wheel

    last = fetch_last_published(plan.publications[0], plan.cells[0], place.keys, tmp_path / "last")
    assert last.read_bytes() == run.wheel.read_bytes()
    assert last.with_name(f"{last.name}.lock.json").read_bytes() == run.folder.lock_file.read_bytes()
    assert last.with_name(f"{last.name}.cell.json").read_text() == run.record.to_json()
    assert run.cache.fetch_wheel(built.key, tmp_path / "cached") == built
    assert (tmp_path / "cached" / built.name).read_bytes() == run.wheel.read_bytes()
    assert run.cache.fetch_objects(CELL, tmp_path / "objects.tar")
    assert (tmp_path / "objects.tar").read_bytes() == b"objects"
    assert run.cache.fetch_wheel("0" * 64, tmp_path) is None
    assert not run.cache.fetch_objects("cpu-py39-x86_64", tmp_path / "none.tar")
    assert not (server and any(request.is_signed for request in server.requests[before:]))
