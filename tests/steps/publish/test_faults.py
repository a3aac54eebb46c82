import itertools
import json
import subprocess
import sys
import threading

import pytest
from steps.publish.runs import clone, commit, make_run, wheel_name
from steps.publish.visitor import links, sha256, whole_wheels
from support.bos_server import Response

from wheelgrid.base.errors import InfrastructureError, PublishRefusedError
from wheelgrid.steps.publish import store
from wheelgrid.storage.backoff import Backoff

ALIAS = "latest/demo-ops/index.html"
ONE_TRY = Backoff(attempts=1)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 1000)


def dies_after(writes):
    """To the bucket this is a killed publisher: its last write lands, and then nothing more arrives."""
    seen = []

    def fault(request):
        if len(seen) >= writes:
            return "drop"
        seen.extend([request] if request.is_write else [])
        return "lose" if len(seen) == writes else None

    return fault


@pytest.mark.parametrize("server", ["bos", "bos-no-conditions"], indirect=True)
def test_killed_after_any_write(checkout, place, server, small_parts):
    """Only a write changes the bucket, so this covers a kill at every request."""
    old, new = wheel_name("1"), wheel_name("2")
    make_run(checkout, place, "1", to="simple/", latest="latest/").publish()
    commit(checkout)
    killed = make_run(checkout, place, "2", latest="latest/", lock_note="killed")
    # The same wheel from another run, under another lock, tests the pairing harder than a rerun would.
    rerun = killed if server.honour_conditions else make_run(checkout, place, "2", latest="latest/")
    server.page_size, before = 1000, dict(server.objects)
    for writes in itertools.count(1):
        server.objects, server.fault = dict(before), dies_after(writes)
        try:
            killed.publish(backoff=ONE_TRY)
            break
        except InfrastructureError:
            server.fault = lambda request: None
        listed = whole_wheels(place) & whole_wheels(place, "simple/demo-ops/")
        assert old in listed
        assert whole_wheels(place, ALIAS) in ([{old}, {new}] if new in listed else [{old}])
        if record := server.objects.get(f"simple/demo-ops/{new}.cell.json"):
            lock = server.objects[f"simple/demo-ops/{new}.lock.json"]
            assert json.loads(record.data)["lock_sha256"] == sha256(lock.data)
        rerun.publish()
        assert whole_wheels(place, "simple/demo-ops/") == {old, new}
        assert whole_wheels(place, "latest/demo-ops/") == {new}
    assert writes > 12


def test_a_process_killed_between_lock_and_record(checkout, place, server):
    run = make_run(checkout, place)
    code = (
        "import os, sys, pathlib; from wheelgrid.event import Event;"
        "from wheelgrid.runfolder import RunFolder;"
        "from wheelgrid.publish.step import publish; folder, checkout = map(pathlib.Path, sys.argv[1:]);"
        "publish(RunFolder(folder), Event('push', 'refs/heads/main'), checkout, os.environ, id)"
    )

    def kill(request):
        if request.is_write and request.key.endswith(".cell.json"):
            child.kill()
            return "drop"
        return None

    server.fault = kill
    child = subprocess.Popen([sys.executable, "-c", code, run.folder.path, checkout], env=place.keys)
    assert child.wait() == -9
    server.fault = lambda request: None
    assert links(place) == {}
    make_run(checkout, place, lock_note="a later push").publish()
    assert whole_wheels(place) == {wheel_name()}
    assert server.objects[f"simple/demo-ops/{wheel_name()}.cell.json"].data == run.record.to_json().encode()


@pytest.mark.parametrize("server", ["bos", "s3"], indirect=True)
@pytest.mark.parametrize("faults", [[429, 500, 502, 503, 504], ["lose"], ["truncate"]], ids=str)
def test_every_kind_of_request_survives_a_fault(checkout, place, server, faults, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 5 << 20)
    seen, turns = set(), itertools.cycle(faults)

    def first_try_fails(request):
        # Also the first read after a write, which is the read-back.
        stage = (request.method, request.target, any(w.key == request.key for w in server.writes))
        fresh = stage not in seen
        seen.add(stage)
        return next(turns) if fresh else None

    run = make_run(checkout, place, latest="latest/", padding=6 << 20)
    server.fault = first_try_fails
    run.publish()
    server.fault = lambda request: None
    assert whole_wheels(place) == whole_wheels(place, ALIAS) == {wheel_name()}


def test_a_service_that_stays_down_is_tried_ever_more_slowly(checkout, place, server):
    server.fault, pauses = lambda request: 503, []
    with pytest.raises(InfrastructureError, match="in 7 tries: HTTP 503"):
        make_run(checkout, place).publish(backoff=Backoff(sleep=pauses.append))
    assert len(pauses) == 6
    assert pauses == sorted(pauses)


def test_a_failed_upload_leaves_no_parts(checkout, place, server, small_parts):
    server.fault = lambda request: 500 if request.query.get("partNumber") == "2" else None
    with pytest.raises(InfrastructureError):
        make_run(checkout, place).publish()
    assert (server.uploads, server.objects) == ({}, {})


def test_a_wheel_that_reads_back_wrong_is_never_listed(checkout, place, server):
    def spoil(request):
        if request.method == "GET" and request.key.endswith(".whl"):
            server.store(request.key, server.objects[request.key].data[::-1])

    server.fault = spoil
    with pytest.raises(PublishRefusedError, match="other bytes"):
        make_run(checkout, place).publish()
    assert list(server.objects) == [f"simple/demo-ops/{wheel_name()}"]


def test_a_service_that_rejects_every_if_match_still_gets_its_pages(checkout, place, server, monkeypatch):
    answer = server.answer
    monkeypatch.setattr(server, "answer", lambda r, body: Response(412) if "if-match" in r.headers else answer(r, body))
    for version in "12":
        make_run(checkout, place, version).publish()
    assert whole_wheels(place) == {wheel_name("1"), wheel_name("2")}


def overtake(server, key, overtaker):
    """Hold the first write of `key` while another publisher does its whole job."""
    once = threading.Lock()

    def fault(request):
        if request.is_write and request.key.endswith(key) and once.acquire(blocking=False):
            overtaker.publish()

    server.fault = fault
    return once


@pytest.mark.parametrize("server", ["bos", "bos-no-conditions"], indirect=True)
@pytest.mark.parametrize("key", ["simple/demo-ops/index.html", "marker", ALIAS])
def test_an_older_push_that_is_overtaken_undoes_nothing(checkout, place, server, key):
    older = make_run(clone(checkout), place, "1", latest="latest/")
    commit(checkout)
    key = f"{older.plan.commit}.json" if key == "marker" else key
    happened = overtake(server, key, make_run(checkout, place, "2", latest="latest/"))
    older.publish()
    assert happened.locked()
    assert whole_wheels(place) == {wheel_name("1"), wheel_name("2")}
    assert whole_wheels(place, ALIAS) == whole_wheels(place, "latest/demo-ops/") == {wheel_name("2")}


@pytest.mark.parametrize("server", ["bos", "bos-no-conditions"], indirect=True)
@pytest.mark.parametrize("key", [".whl", ".lock.json", ".cell.json"])
def test_two_pushes_of_the_same_wheel_leave_a_matching_record_and_lock(checkout, place, server, key):
    happened = overtake(server, key, make_run(checkout, place, lock_note="second"))
    make_run(checkout, place, lock_note="first").publish()
    assert happened.locked()
    assert whole_wheels(place) == {wheel_name()}


def test_a_race_for_one_name_has_one_winner(checkout, place, server):
    winner = make_run(checkout, place, content="winner")
    overtake(server, ".whl", winner)
    with pytest.raises(PublishRefusedError, match="other bytes"):
        make_run(checkout, place, content="slower").publish()
    assert whole_wheels(place) == {wheel_name()}
    assert links(place)[wheel_name()].digests["sha256"] == winner.record.wheel.sha256
