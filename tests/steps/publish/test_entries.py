"""An entry's own credentials, its copies under a fixed name, and its commands."""

import os
import subprocess

import pytest
from steps.publish.runs import CELL, PUSH, Place, clone, commit, make_run, wheel_name
from steps.publish.visitor import copy_of, whole_wheels

from wheelgrid.base.errors import ConfigError, InfrastructureError, PublishRefusedError
from wheelgrid.model.config.publish import Publish, SharedCache
from wheelgrid.model.config.runner import Runner
from wheelgrid.model.event import Event
from wheelgrid.setup.doctor.service_checks import check_keys
from wheelgrid.steps.publish.step import check_before_building

CELLS = [CELL, "cu129-py312-x86_64"]


def named(keys, name):
    return {f"{variable}_{name}": value for variable, value in keys.items()}


def test_each_table_uses_its_own_credentials_and_never_the_plain_ones(checkout, place, server):
    good, run = place.keys, make_run(checkout, place, credentials="the-index")
    run.change_plan(shared_cache=SharedCache(url=f"{place.root}cache/", endpoint=place.endpoint, credentials="CACHE"))
    with pytest.raises(ConfigError, match="set BOS_ACCESS_KEY_ID_THE_INDEX and BOS_SECRET_ACCESS_KEY_THE_INDEX"):
        check_before_building(run.plan, PUSH, good | named(good, "CACHE"))
    checks = check_keys(run.plan, PUSH, good | named(good, "THE_INDEX"))
    assert {check.name: check.status for check in checks} == {"keys bos THE_INDEX": "ok", "keys bos CACHE": "missing"}

    place.keys = named(good, "THE_INDEX") | named(good, "CACHE") | {"BOS_SESSION_TOKEN_CACHE": "for-the-cache"}
    assert run.publish().unchanged == ()
    tokens = {(r.key.partition("/")[0], r.headers.get("x-bce-security-token")) for r in server.writes}
    assert tokens == {("simple", None), ("cache", "for-the-cache")}
    assert Runner.read({"pass-env": ["*"]}, "").variables(place.keys | named({"AWS_SESSION_TOKEN": "x"}, "A")) == {}


def test_named_s3_credentials_do_not_fall_back_to_a_profile(checkout, monkeypatch):
    monkeypatch.setattr("boto3.Session.get_credentials", lambda _: object())
    check_before_building(make_run(checkout, Place("s3://wheels/")).plan, PUSH, {})
    with pytest.raises(ConfigError, match="AWS_ACCESS_KEY_ID_B"):
        check_before_building(make_run(checkout, Place("s3://wheels/"), credentials="b").plan, PUSH, {})


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"credentials": "id:secret"}, "not a secret"),
        ({"latest-version": "0"}, "give that too"),
        ({"latest-version": "../x", "latest": "file:///b"}, "Invalid version"),
    ],
)
def test_bad_keys(keys, problem):
    with pytest.raises(ConfigError, match=problem):
        Publish.read({"to": "file:///a", "branches": ["main"], **keys}, "matrix")


@pytest.mark.slow
def test_the_copy_follows_latest_and_is_on_no_page(checkout, place, server):
    entry = {"to": "{commit}/", "latest": "latest/", "latest-version": "0", "layout": "flat"}
    old, new = [(commit(checkout), make_run(clone(checkout), place, version, **entry))[1] for version in "12"]
    for run, expected in [(old, "1"), (new, "2"), (old, "2")]:
        run.publish()
        assert whole_wheels(place, "latest/") == {copy_of(place, "latest/")} == {wheel_name(expected)}
    assert {request.headers["cache-control"] for request in server.writes if request.method == "PUT"} == {"no-cache"}
    with pytest.raises(PublishRefusedError, match=f"different wheels named {wheel_name('0')}"):
        make_run(checkout, place, "3+{cuda}", cells=CELLS, **entry).publish()


def test_commands_run_once_after_the_upload_with_no_credentials(checkout, place, server, tmp_path):
    log, branch = tmp_path / "log", "a'b\"$(touch x); `touch x`"
    after = [f"echo {{cuda}} >>{log}", f"echo '{{branch}}' \"$OTHER\" >>{log}", "! env | grep ACCESS_KEY"]
    run = make_run(checkout, place, cells=CELLS, to="{cuda}/", after=after, branch=branch)
    place.keys |= named(place.keys, "ELSE") | {"PATH": os.environ["PATH"], "OTHER": "passed"}
    assert len(run.publish(dry_run=True).commands) == 4
    with pytest.raises(PublishRefusedError):
        run.publish(Event("pr", PUSH.ref))
    server.fault = lambda request: 403 if request.key.endswith("index.html") else None
    with pytest.raises(InfrastructureError):
        run.publish()
    assert not log.exists()
    server.fault = lambda request: None
    run.publish()
    assert log.read_text().splitlines() == ["cu130", "cu129", f"{branch} passed"]


def test_a_failed_command_is_reported_and_a_rerun_runs_it_again(checkout, place, tmp_path):
    place.keys |= {"PATH": os.environ["PATH"], "HOOK_TOKEN": "hidden-token"}
    failing = [f"echo refused $HOOK_TOKEN; test -e {tmp_path}/up", f"touch {tmp_path}/next"]
    run = make_run(checkout, place, after=failing)
    other = make_run(checkout, place, to="other/", after=[f"touch {tmp_path}/other"])
    run.change_plan(publications=run.plan.publications + other.plan.publications)
    with pytest.raises(InfrastructureError, match=r"published, but .* exit code 1\.\n  refused \*\*\*"):
        run.publish()
    assert [(tmp_path / name).exists() for name in ("next", "other")] == [False, True]
    (tmp_path / "up").touch()
    assert run.publish().written == ()
    assert (tmp_path / "next").exists()
    with pytest.raises(ConfigError, match="exit code 127"):
        make_run(checkout, place, after=["./no-such-program"]).publish()


@pytest.mark.slow
def test_a_command_that_hangs_is_killed_with_its_children(checkout, place, tmp_path):
    place.keys["PATH"] = os.environ["PATH"]
    with pytest.raises(InfrastructureError, match="past its after-timeout of 1 s"):
        make_run(checkout, place, after=[f"flock {tmp_path}/held sleep 999 & wait"], after_timeout=1).publish()
    assert subprocess.run(["flock", "--timeout=60", tmp_path / "held", "true"]).returncode == 0
