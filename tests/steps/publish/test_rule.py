import json
import logging
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from steps.publish.runs import CELL, PUSH, Place, commit, make_cell, make_run, wheel_name
from steps.publish.visitor import links, whole_wheels

from wheelgrid.base.errors import ConfigError, PublishRefusedError
from wheelgrid.model import records
from wheelgrid.model.event import Event, detect_event
from wheelgrid.model.findings import AuditResult, finding
from wheelgrid.steps.publish.rule import Evidence, objections, why_no_upload
from wheelgrid.steps.publish.step import check_before_building, keep_objects
from wheelgrid.storage.buckets.endpoints import public_url
from wheelgrid.storage.urls import parse_folder

OTHER = "cu129-py312-x86_64"


@pytest.mark.slow
def test_no_combination_but_a_true_push_writes(checkout, place, server):
    run = make_run(checkout, place, latest="latest/", cache=True, branches=["*"], tags=["*"])
    plan, record, draw = run.plan, run.record, random.Random(7)
    github = ["pull_request", "pull_request_target", "pull_request_review", "merge_group", "schedule"]
    github += ["workflow_dispatch", "workflow_run", "release", "Push", "push", "push", None, None]
    gitlab = ["merge_request_event", "schedule", "web", "trigger", "push", "push", None, None, None]
    kinds = ["pr", "schedule", "local", "push", "push", "push"]
    tried = 0
    for _ in range(400):
        hub, lab, asked = draw.choice(github), draw.choice(gitlab), draw.choice([*kinds, None, None])
        planned, recorded, compiled = (draw.choice(kinds) for _ in range(3))
        says_push = {hub, lab} <= {"push", None} and (asked == "push" or (asked is None and (hub or lab)))
        if says_push and {planned, recorded, compiled} == {"push"}:
            continue
        environ = {"GITHUB_EVENT_NAME": hub, "GITHUB_REF": PUSH.ref} if hub else {}
        environ |= {"CI_PIPELINE_SOURCE": lab, "CI_COMMIT_BRANCH": "main"} if lab else {}
        plan.changed(event=planned).write(run.folder.plan_file)
        run.change_record(event=recorded, wheel=record.wheel.changed(built_by=compiled))
        with pytest.raises(PublishRefusedError):
            run.publish(detect_event(environ, asked, PUSH.ref))
        tried += 1
    assert tried > 350
    assert server.requests == []

    plan.write(run.folder.plan_file)
    run.folder.write_record(record)
    assert run.publish(detect_event({"GITHUB_EVENT_NAME": "push", "GITHUB_REF": PUSH.ref})).written


def edited(source):
    return source.changed(changed_paths=("setup.py",))


def without_lock(run):
    for record in run.folder.read_records().values():
        run.folder.write_record(record.changed(lock_sha256=None))


SPOILERS = {
    "checkout has uncommitted changes: new.py": lambda run: (run.checkout / "new.py").touch(),
    "checkout is at": lambda run: commit(run.checkout),
    "planned with uncommitted": lambda run: run.change_plan(source=edited(run.plan.source)),
    "planned for refs/heads/other": lambda run: run.change_plan(ref="refs/heads/other"),
    "built with uncommitted": lambda run: run.change_record(source=edited(run.record.source)),
    "recorded for refs/heads/main at ffff": lambda run: run.change_record(commit="f" * 40),
    "recorded for refs/tags/v1": lambda run: run.change_record(ref="refs/tags/v1"),
    "recorded for refs/heads/main at": lambda run: run.change_record(source=run.plan.source.changed(commit="f" * 40)),
    "holds the record of": lambda run: shutil.copy(run.folder.record_file(CELL), run.folder.record_file(OTHER)),
    "not built under": lambda run: (run.folder.lock_file.unlink(), without_lock(run)),
    "built elsewhere": lambda run: run.change_record(wheel=run.record.wheel.changed(key=None)),
    "lock.json": lambda run: run.folder.lock_file.write_text("{}"),
    "differs from its record": lambda run: run.wheel.write_bytes(run.wheel.read_bytes() + b"\0"),
    "missing from the run folder": lambda run: run.wheel.unlink(),
    "has not been built": lambda run: run.folder.record_file(OTHER).unlink(),
    "passed its audit": lambda run: run.change_record(audit=AuditResult(findings=[finding("glibc", "")])),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_one_bad_cell_or_checkout_stops_the_whole_matrix(checkout, place, server, reason):
    run = make_run(checkout, place, cells=[CELL, OTHER], to="{cuda}/")
    SPOILERS[reason](run)
    with pytest.raises(PublishRefusedError, match=reason):
        run.publish()
    assert any(reason in refusal for refusal in run.publish(dry_run=True).refusals)
    assert server.requests == []


def test_only_what_leaves_the_host_is_judged(checkout, place):
    run = make_run(checkout, place, cells=[CELL, OTHER], to="{cuda}/", cache=True)
    plan, (entry,), other = run.plan, run.plan.publications, run.folder.read_record(OTHER)
    for_main = entry.changed(to={CELL: entry.to[CELL]})
    for_tags = entry.changed(entry=entry.entry.changed(branches=(), tags=("v*",)))

    def reasons(record, *publications, cache=None):
        narrowed = plan.changed(publications=publications, shared_cache=cache)
        return objections(Evidence(run.folder, narrowed, run.folder.read_records() | {OTHER: record}), PUSH, checkout)

    failed, by_pr = other.changed(status="failed", wheel=None), other.changed(event="pr")
    assert reasons(failed, for_main, for_tags, cache=plan.shared_cache) == reasons(by_pr, for_main, for_tags) == []
    assert reasons(by_pr, for_main, cache=plan.shared_cache) == [f"{OTHER} was recorded by a pull request."]
    assert "No [[publish]] entry matches" in reasons(other, for_tags)[0]
    assert "select no cell" in reasons(other, entry.changed(to={}))[0]

    # A wheel that failed its audit is not judged, so it must not reach the cache either.
    run.change_plan(publications=[for_main])
    run.folder.write_record(other.changed(status="failed", audit=AuditResult(findings=[finding("glibc", "")])))
    run.publish()
    assert run.cache.fetch_wheel(other.wheel.key, checkout.parent) is None


def test_head_must_be_the_pushed_commit(checkout, place):
    with pytest.raises(PublishRefusedError, match="is about aaaa"):
        make_run(checkout, place).publish(Event("push", PUSH.ref, "GitHub's push event", commit="a" * 40))


@pytest.mark.parametrize(
    ("state", "enough_for_built"),
    [
        ({"status": "untested", "step": "audit"}, True),
        ({"status": "error", "step": "test"}, True),
        ({"status": "error", "step": "test", "tests": records.TestCounts(failed=1)}, False),
        ({"status": "error", "step": "test", "suites": {"a": records.SuiteResult(status="failed")}}, False),
        ({"status": "error", "step": "audit"}, False),
        ({"status": "failed"}, False),
        ({"status": "skipped"}, False),
        ({"status": "pending"}, False),
    ],
)
def test_require(checkout, place, state, enough_for_built):
    for level in ("passed", "built"):
        run = make_run(checkout, place, require=level)
        run.change_record(**state)
        with suppress(PublishRefusedError):
            run.publish()
        assert bool(links(place)) == (level == "built" and enough_for_built)


@pytest.mark.parametrize(
    ("ref", "uploads"),
    [("heads/release/1", True), ("tags/v1", True), ("heads/v1", False), ("tags/release/1", False)],
)
def test_branches_and_tags_are_told_apart(checkout, place, server, ref, uploads):
    run = make_run(checkout, place, branches=["release/*"], tags=["v*"], cache=True)
    event = Event("push", f"refs/{ref}")
    run.change_plan(ref=event.ref)
    run.change_record(ref=event.ref)
    assert (why_no_upload(run.plan, event) is None) == uploads
    with suppress(PublishRefusedError):
        run.publish(event)
    assert bool(server.writes) == uploads


def test_a_dry_run_needs_no_push_no_keys_and_no_wheel(checkout, place, server):
    run = make_run(checkout, Place(place.root, place.endpoint), cells=[CELL, OTHER], to="{cuda}/")
    run.folder.record_file(OTHER).unlink()
    result = run.publish(Event("pr"), dry_run=True)
    assert f"bos://wheels/cu130/demo-ops/{wheel_name()}" in result.written
    assert f"bos://wheels/cu129/<package>/<package>-<version>-{OTHER}.whl" in result.written
    assert result.refusals == (
        "Only a push uploads, and this is a pull request.",
        f"{OTHER} has not been built.",
    )
    assert server.requests == []


def test_two_cuda_versions_may_not_share_a_name(checkout, place, server):
    for addresses in ({}, {"to": "{cuda}/", "latest": "latest/"}):
        run = make_run(checkout, place, cells=[CELL, OTHER], content="{cuda}", **addresses)
        with pytest.raises(PublishRefusedError, match="would put wheels of one name"):
            check_before_building(run.plan, PUSH, place.keys)
        with pytest.raises(PublishRefusedError, match="made different wheels"):
            run.publish()
    assert server.requests == []


@pytest.mark.parametrize("settings", [{"package": {"local-version": "a"}}, {"build": {"env": {"LABEL": "a"}}}])
def test_cells_that_may_get_other_versions_are_let_build(checkout, place, settings):
    run = make_run(checkout, place, "1+{cuda}", cells=[CELL, OTHER])
    check_before_building(run.plan.changed(cells=(make_cell(CELL, **settings), make_cell(OTHER))), PUSH, place.keys)
    run.publish()
    assert whole_wheels(place) == {wheel_name("1+cu129"), wheel_name("1+cu130")}


@pytest.mark.parametrize(("root", "name"), [("bos://wheels/", "BOS"), ("s3://wheels/", "AWS")])
def test_missing_keys_are_found_early_and_only_on_a_push(checkout, server, root, name):
    plan = make_run(checkout, Place(root, server.endpoint)).plan
    check_before_building(plan, Event("pr", PUSH.ref), {})
    check_before_building(plan, Event("push", "refs/heads/topic"), {})
    with pytest.raises(ConfigError, match=f"{name}_ACCESS_KEY_ID and {name}_SECRET_ACCESS_KEY"):
        check_before_building(plan, PUSH, {})
    assert server.requests == []


def test_a_dirty_checkout_is_found_early(checkout, place):
    (checkout / "new.py").touch()
    with pytest.raises(PublishRefusedError, match="uncommitted"):
        check_before_building(make_run(checkout, place).plan, PUSH, place.keys)


@pytest.mark.parametrize("server", ["bos", "s3"], indirect=True)
def test_wrong_keys_are_named_but_never_shown(checkout, place, caplog):
    prefix = "BOS" if place.root.startswith("bos") else "AWS"
    place.keys |= {f"{prefix}_SECRET_ACCESS_KEY": "hidden-secret", f"{prefix}_SESSION_TOKEN": "hidden-token"}
    with (
        caplog.at_level(logging.DEBUG),
        pytest.raises(ConfigError, match="refused the storage credentials") as caught,
    ):
        make_run(checkout, place).publish()
    assert "hidden-" not in f"{caught.value}{caplog.text}"


@pytest.mark.parametrize(
    "text",
    [
        "bos://wheels/a/../b",
        "file:///srv/./a",
        "s3://wheels/a\\b",
        "s3://wheels/a\nb",
        "bos://A_/",
        "file://dist",
    ],
)
def test_bad_addresses(text):
    with pytest.raises(ConfigError):
        parse_folder(text, None, {})


def test_an_alias_needs_a_folder_of_its_own(checkout, place):
    with pytest.raises(ConfigError, match="both `to` and `latest`"):
        check_before_building(make_run(checkout, place, latest="simple").plan, PUSH, place.keys)


@pytest.mark.parametrize(
    ("text", "endpoint", "url"),
    [
        ("bos://wheels/", None, "https://wheels.bj.bcebos.com"),
        ("bos://wheels/", "su.bcebos.com/", "https://wheels.su.bcebos.com"),
        ("s3://wheels/", None, "https://wheels.s3.amazonaws.com"),
        ("s3://wheels/", "store.example:9000", "https://store.example:9000/wheels"),
        ("s3://wheels/", "http://store.example", "http://store.example/wheels"),
    ],
)
def test_https_unless_the_endpoint_says_http(text, endpoint, url):
    assert public_url(parse_folder(text, endpoint, {}).location, {}) == url


def test_the_sdks_are_imported_only_when_used():
    code = "import sys, json, wheelgrid.steps.publish.step; print(json.dumps(list(sys.modules)))"
    modules = set(json.loads(subprocess.check_output([sys.executable, "-c", code])))
    assert not modules & {"boto3", "botocore", "baidubce"}


def test_a_push_whose_build_ran_out_of_time_keeps_its_objects_and_nothing_else(checkout, place, server, tmp_path):
    run = make_run(checkout, place, cells=[CELL, OTHER], to="{cuda}/", cache=True)
    timed_out = run.folder.read_record(CELL).changed(status="failed", step="build", wheel=None, audit=None)
    (run.folder.cell_folder(CELL) / "objects.tar").write_bytes(b"half of them")

    def refused(record, event=PUSH):
        run.folder.write_record(record)
        with pytest.raises(PublishRefusedError):
            run.publish(event)
        keep_objects(run.folder, event, checkout, place.keys, run.progress.append)

    refused(timed_out, Event("pr", PUSH.ref))
    refused(timed_out, Event("push", "refs/heads/topic"))
    for fields in ({"event": "pr"}, {"source": edited(timed_out.source)}, {"lock_sha256": "0" * 64}):
        refused(timed_out.changed(**fields))
    (checkout / "new.py").touch()
    refused(timed_out)
    assert server.requests == []
    (checkout / "new.py").unlink()
    with pytest.raises(PublishRefusedError, match="has the status 'failed'"):
        run.publish()
    assert all("cache/objects/" in request.key for request in server.writes)
    assert run.cache.fetch_objects(CELL, tmp_path / "got") and (tmp_path / "got").read_bytes() == b"half of them"
