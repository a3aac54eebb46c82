import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
from steps.publish.runs import PUSH, QUICK, Place, clone, commit, make_run, wheel_name
from steps.publish.visitor import copy_of, links, sha256, whole_wheels
from support.bos_server import BosServer, Response

from wheelgrid.base.errors import InfrastructureError, PublishRefusedError, StoppedError
from wheelgrid.machine import backoff
from wheelgrid.machine.backoff import Backoff
from wheelgrid.steps.publish import store
from wheelgrid.steps.publish.step import publish
from wheelgrid.storage.published import fetch_last_published

ALIAS = "latest/demo-ops/index.html"
ONE_TRY = Backoff(attempts=1)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 1000)


@pytest.mark.slow
def test_killed_after_any_write(checkout, place, server):
    """Only a write changes the bucket, so its states between requests are all that a kill can leave."""
    old, new = wheel_name("1"), wheel_name("2")
    same = {"latest": "latest/", "latest-version": "0", "inputs": {"files": "same"}}
    make_run(checkout, place, "1", **same).publish()
    commit(checkout)
    killed = make_run(checkout, place, "2", lock_note="killed", **same)
    # Another run, with another lock and other bytes from the same inputs, is harder than a rerun.
    later = make_run(checkout, place, "2", content="rebuilt", **same)
    states = []
    server.fault = lambda request: states.append(dict(server.objects)) if request.is_write else None
    killed.publish()
    server.fault, server.page_size = lambda request: None, 1000
    assert len(states) > 12
    for number, state in enumerate(states):
        server.objects = state
        listed = whole_wheels(place) & whole_wheels(place, "simple/demo-ops/")
        assert old in listed
        assert whole_wheels(place, ALIAS) in ([{old}, {new}] if new in listed else [{old}])
        if record := server.objects.get(f"simple/demo-ops/{new}.cell.json"):
            lock = server.objects[f"simple/demo-ops/{new}.lock.json"]
            assert json.loads(record.data)["lock_sha256"] == sha256(lock.data)
        # Until its sidecars are whole, it matters who finishes the job.
        for run in [later, killed] if any("/pending/" in key for key in state) else [(later, killed)[number % 2]]:
            server.objects, server.honour_conditions = dict(state), run is killed
            run.publish()
            assert whole_wheels(place, "simple/demo-ops/") == {old, new}
            assert whole_wheels(place, "latest/demo-ops/") == {copy_of(place)} == {new}
            assert run is later or not any("/pending/" in key for key in server.objects)


@pytest.mark.slow
def test_a_process_killed_between_lock_and_record(checkout, place, server):
    run = make_run(checkout, place)
    code = (
        "import os, sys, pathlib; from wheelgrid.model.event import Event;"
        "from wheelgrid.model.runfolder import RunFolder;"
        "from wheelgrid.steps.publish.step import publish; folder, checkout = map(pathlib.Path, sys.argv[1:]);"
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
@pytest.mark.slow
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


def test_a_service_that_stays_down_is_retried_ever_more_slowly_and_aloud(checkout, place, server, monkeypatch):
    pauses, run = [], make_run(checkout, place)
    monkeypatch.setattr(server, "answer", lambda *_: Response(503))
    monkeypatch.setattr(Backoff, "sleep", lambda _, seconds: seconds and pauses.append(seconds))
    with pytest.raises(InfrastructureError, match="in 7 attempts: HTTP 503"):
        run.publish(backoff=Backoff())
    assert len(pauses) == sum("HTTP 503. Retrying in" in notice.text for notice in run.progress) == 6
    assert pauses == sorted(pauses)


@pytest.mark.parametrize("silent", [True, False], ids=["for a response", "before a retry"])
def test_a_wait_is_announced_and_an_interrupt_ends_it(checkout, place, server, monkeypatch, silent):
    monkeypatch.setattr(backoff, "_TICKS_BETWEEN_NOTICES", 1 if silent else 1000)
    run, stop, over = make_run(checkout, place), threading.Event(), threading.Event()
    server.fault = lambda request: (silent and over.wait(), 503)[1]

    def interrupt(notice):
        assert ("Waiting to read" if silent else "Retrying in") in notice.text
        stop.set()

    with pytest.raises(StoppedError):
        publish(run.folder, PUSH, checkout, place.keys, interrupt, backoff=Backoff(2, 9999, 9999, stop))
    over.set()


@pytest.mark.parametrize("root", ["bos://wheels/", "s3://wheels/"])
@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"'}])
def test_a_maintenance_page_is_the_services_fault(checkout, place, server, tmp_path, monkeypatch, root, headers):
    keys = place.keys | {name.replace("BOS", "AWS"): value for name, value in place.keys.items()}
    run = make_run(checkout, Place(root, place.endpoint, keys))
    monkeypatch.setattr(server, "answer", lambda *_: Response(200, b"<html>Back soon</html>", headers))
    with pytest.raises(InfrastructureError, match="maintenance page"):
        run.publish()
    with pytest.raises(InfrastructureError, match="maintenance page"):
        fetch_last_published(run.plan.publications[0], run.plan.cells[0], {}, tmp_path, backoff=QUICK)
    assert not server.writes


@pytest.mark.parametrize("server", ["bos", "s3"], indirect=True)
def test_a_service_that_answers_conditions_with_501_is_written_without_them(checkout, place, server, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 5 << 20)
    xml, json_ = b"<Error><Code>NotImplemented</Code></Error>", b'{"code":"NotImplemented","message":"","requestId":""}'
    refusal, answer = Response(501, xml if place.root.startswith("s3") else json_), server.answer
    conditions = {"if-match", "if-none-match"}
    monkeypatch.setattr(server, "answer", lambda r, body: refusal if conditions & set(r.headers) else answer(r, body))
    for version, padding in [("1", 6 << 20), ("2", 0)]:
        make_run(checkout, place, version, padding=padding).publish()
    assert whole_wheels(place) == {wheel_name("1"), wheel_name("2")}
    assert sum(bool(conditions & set(request.headers)) for request in server.requests) == 2


def test_bos_trusts_the_runners_ca_certificate(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    with BosServer() as bos:
        certificate = bos.use_tls(tmp_path)
        run = make_run(checkout, Place("bos://wheels/", bos.endpoint, bos.keys))
        with pytest.raises(InfrastructureError, match="not trusted; name your CA certificate as ca-bundle"):
            run.publish(backoff=ONE_TRY)
        run.place.keys = bos.keys | {"REQUESTS_CA_BUNDLE": str(certificate)}
        assert run.publish().written


def test_a_failed_upload_leaves_no_parts(checkout, place, server, small_parts):
    server.fault = lambda request: 500 if request.query.get("partNumber") == "2" else None
    with pytest.raises(InfrastructureError):
        make_run(checkout, place).publish()
    assert server.uploads == {}
    assert all("/.wheelgrid/pending/" in key for key in server.objects)


def test_a_wheel_that_reads_back_wrong_is_never_listed(checkout, place, server):
    def spoil(request):
        if request.method == "GET" and request.key.endswith(".whl") and request.key in server.objects:
            server.store(request.key, server.objects[request.key].data[::-1])

    server.fault = spoil
    with pytest.raises(PublishRefusedError, match="other bytes"):
        make_run(checkout, place).publish()
    assert [key for key in server.objects if "/.wheelgrid/pending/" not in key] == [f"simple/demo-ops/{wheel_name()}"]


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
@pytest.mark.parametrize("key", ["simple/demo-ops/index.html", "marker", ALIAS, wheel_name("0"), ".whl.name"])
def test_an_older_push_that_is_overtaken_undoes_nothing(checkout, place, server, key):
    older = make_run(clone(checkout), place, "1", latest="latest/", latest_version="0")
    commit(checkout)
    key = f"{older.plan.commit}.json" if key == "marker" else key
    happened = overtake(server, key, make_run(checkout, place, "2", latest="latest/", latest_version="0"))
    older.publish()
    assert happened.locked()
    assert whole_wheels(place) == {wheel_name("1"), wheel_name("2")}
    assert whole_wheels(place, ALIAS) == whole_wheels(place, "latest/demo-ops/") == {wheel_name("2")}
    assert copy_of(place) == wheel_name("2")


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


def test_a_race_with_the_same_inputs_has_no_loser(checkout, place, server):
    winner = make_run(checkout, place, content="winner", inputs={"files": "same"})
    overtake(server, ".whl", winner)
    make_run(checkout, place, content="slower", inputs={"files": "same"}, latest="latest/").publish()
    assert whole_wheels(place) == whole_wheels(place, ALIAS) == {wheel_name()}
    assert links(place, ALIAS)[wheel_name()].digests["sha256"] == winner.record.wheel.sha256


@pytest.mark.slow
def test_an_overtaken_push_never_moves_the_copy_back_even_for_a_moment(checkout, place, server, monkeypatch):
    entry, key = {"latest": "latest/", "latest-version": "0"}, f"latest/demo-ops/{wheel_name('0')}"
    runs = [(commit(checkout), make_run(clone(checkout), place, version, **entry))[1] for version in "123"]
    runs[0].publish()
    stored, keep = [], server.store
    monkeypatch.setattr(server, "store", lambda *arguments: (stored.append(arguments[:2]), keep(*arguments)))
    overtake(server, key, runs[2])
    runs[1].publish()
    assert [data for name, data in stored if name == key] == [runs[2].wheel.read_bytes()]
