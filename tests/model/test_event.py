import itertools
import json

import pytest

from wheelgrid.base.errors import ConfigError, PublishRefusedError
from wheelgrid.model.event import detect_event

MAIN = "refs/heads/main"


def github(name, ref=MAIN):
    return {"GITHUB_ACTIONS": "true", "GITHUB_EVENT_NAME": name, "GITHUB_REF": ref}


def gitlab(source, **more):
    return {"GITLAB_CI": "true", "CI_PIPELINE_SOURCE": source, "CI_COMMIT_BRANCH": "main", **more}


NOT_PUSHES = [
    (github("pull_request", "refs/pull/1/merge"), "pr"),
    (github("pull_request_target"), "pr"),
    (github("pull_request_review"), "pr"),
    (github("pull_request_review_comment"), "pr"),
    (github("merge_group"), "pr"),
    (github("push", "refs/heads/gh-readonly-queue/main/pr-1"), "pr"),
    (github("schedule"), "schedule"),
    (github("workflow_dispatch"), "local"),
    (github("workflow_run"), "local"),
    (github("push", ""), "local"),
    (github(""), "local"),
    (gitlab("merge_request_event"), "pr"),
    (gitlab("push", CI_MERGE_REQUEST_IID="7"), "pr"),
    (gitlab("schedule"), "schedule"),
    (gitlab("web"), "local"),
    (github("push") | gitlab("merge_request_event"), "pr"),
]


@pytest.mark.parametrize(("environ", "kind"), NOT_PUSHES)
def test_no_option_turns_another_event_into_a_push(environ, kind):
    assert detect_event(environ).kind == kind
    for asked, ref in itertools.product((None, "pr", "schedule", "local"), (None, MAIN)):
        assert detect_event(environ, asked, ref).kind != "push"
    for ref in (None, MAIN):
        with pytest.raises(PublishRefusedError):
            detect_event(environ, "push", ref)


@pytest.mark.parametrize(
    ("environ", "ref"),
    [
        (github("push"), MAIN),
        (github("push", "refs/tags/v1"), "refs/tags/v1"),
        (gitlab("push"), MAIN),
        (gitlab("push", CI_COMMIT_TAG="v1"), "refs/tags/v1"),
    ],
)
def test_pushes(environ, ref):
    event = detect_event(environ)
    assert (event.kind, event.ref) == ("push", ref)
    with pytest.raises(PublishRefusedError, match="not of refs/heads/other"):
        detect_event(environ, "push", "refs/heads/other")


def test_a_deleted_branch_is_no_push(tmp_path):
    (tmp_path / "event.json").write_text(json.dumps({"deleted": True}))
    assert detect_event(github("push") | {"GITHUB_EVENT_PATH": str(tmp_path / "event.json")}).kind == "local"


def test_outside_ci_a_push_needs_a_full_ref():
    assert detect_event({}, None, MAIN).kind == "local"
    assert detect_event({}, "push", MAIN).kind == "push"
    for ref in (None, "main", "refs/pull/1/merge", "refs/heads/../x", "refs/heads/"):
        with pytest.raises(ConfigError):
            detect_event({}, "push", ref)
