"""A push whose wheel has a published name, and other bytes."""

import shutil
from dataclasses import replace

import pytest
from steps.publish.runs import clone, commit, make_cell, make_run, wheel_name
from steps.publish.visitor import copy_of, links, whole_wheels
from support.project import PUSH, REPOSITORY

from wheelgrid.base.errors import PublishRefusedError
from wheelgrid.environment.context import Run
from wheelgrid.environment.runtime.docker import DockerRuntime
from wheelgrid.machine.cache.store import OPEN_SCOPE, Cache
from wheelgrid.model.config.runner import Runner
from wheelgrid.model.inputs import declared_inputs, differing, digests
from wheelgrid.model.records import Environment, Lock, Recipe
from wheelgrid.steps.build.reuse import build_inputs, find_wheel, keep_wheel

NARROW = {"package": {"inputs": ["ops/"]}}
ALIAS = "latest/demo-ops/index.html"


def test_the_published_wheel_stays_and_every_link_has_its_hash(checkout, place, server):
    inputs = {"package.inputs": "1", "wheelgrid": "1", "default image": "1", "Python and system": "1"}
    first = make_run(checkout, place, content="first", inputs=inputs, settings=NARROW)
    first.publish()
    commit(checkout, 1_700_000_100)
    upgraded = dict.fromkeys(inputs, "2") | {"package.inputs": "1"}
    writes = len(server.writes)
    assert make_run(checkout, place, content="second", inputs=upgraded, settings=NARROW).publish().written == ()
    assert len(server.writes) == writes

    # The alias is new, so its copy has to come from the bucket. A new destination gets this run's bytes.
    third = make_run(checkout, place, content="third", inputs=upgraded, latest="latest/", latest_version="0")
    by_commit = make_run(checkout, place, to="{commit}/", latest="other/").plan.publications
    third.change_plan(publications=third.plan.publications + by_commit)
    third.publish()
    assert copy_of(place) == wheel_name()
    pages = ["simple/", "latest/", f"{third.plan.commit}/", "other/"]
    assert all(whole_wheels(place, f"{page}demo-ops/") for page in pages)
    hashes = [links(place, f"{page}demo-ops/")[wheel_name()].digests["sha256"] for page in pages]
    assert hashes == [first.record.wheel.sha256] * 2 + [third.record.wheel.sha256] * 2


@pytest.mark.parametrize("content", ["first", "rebuilt"])
@pytest.mark.slow
def test_a_commits_folder_links_to_the_earlier_wheel_of_the_same_inputs(checkout, place, server, content):
    def push(content, files):
        commit(checkout, files={"ops/kernel.cu": files})
        entry = {"to": "{commit}/", "latest": "latest/", "latest-version": "0", "settings": NARROW}
        run = make_run(checkout, place, content=content, inputs={"package.inputs": files}, **entry)
        result = run.publish()
        assert whole_wheels(place, f"{run.plan.commit}/demo-ops/") == whole_wheels(place, ALIAS) == {copy_of(place)}
        assert all(url.removeprefix(place.root) in server.objects for url in result.unchanged)
        return run, {url.removeprefix(place.root) for url in result.written}

    first, _ = push("first", "1")
    for _ in range(2):
        run, written = push(content, "1")
        assert written == {f"{run.plan.commit}/index.html", f"{run.plan.commit}/demo-ops/index.html"}
        assert first.plan.commit in links(place, ALIAS)[wheel_name()].url
    # Other inputs have a free name here. So have the same, once an expiry rule has taken the earlier wheel.
    for _ in range(2):
        run, written = push("changed", "2")
        key = f"{run.plan.commit}/demo-ops/{wheel_name()}"
        assert key in written
        del server.objects[key]


def test_a_refusal_names_the_inputs_that_differ(checkout, place, server):
    make_run(checkout, place, inputs={"cell": "1", "commit": "1", "framework": "1", "wheelgrid": "1"}).publish()
    writes = len(server.writes)
    inputs = {"cell": "1", "commit": "2", "build.env": "2", "wheelgrid": "2"}
    with pytest.raises(PublishRefusedError, match=r"(?s)differ: commit, framework, build\.env\..*package\.inputs"):
        make_run(checkout, place, content="other", inputs=inputs).publish()
    assert len(server.writes) == writes
    server.store(f"simple/demo-ops/{wheel_name()}", b"put there by hand")
    with pytest.raises(PublishRefusedError, match="No record beside it"):
        make_run(checkout, place, content="other", inputs=inputs).publish()


@pytest.mark.parametrize("published", [{}, {"commit": "1"}], ids=["no digests", "before package.inputs was set"])
@pytest.mark.slow
def test_git_decides_where_the_digests_cannot(checkout, place, published):
    def publish(clone):
        return make_run(clone, place, content="new", inputs={"package.inputs": "2"}, settings=NARROW).publish()

    commit(checkout, files={"ops/kernel.cu": "1"})
    make_run(checkout, place, inputs=published).publish()
    commit(checkout, files={"NOTES": "1"})
    assert publish(checkout).written == ()
    with pytest.raises(PublishRefusedError, match="this clone cannot show them"):
        publish(clone(checkout, "--depth=1"))
    commit(checkout, files={"ops/kernel.cu": "2"})
    with pytest.raises(PublishRefusedError, match=r"differ: package\.inputs\."):
        publish(checkout)


def test_only_keys_that_the_matrix_sets_and_that_shape_the_wheel_have_digests():
    def inputs(**tables):
        return digests(declared_inputs(make_cell("cu130-py312-x86_64", **tables).settings, "main", None, []))

    assert list(inputs()) == ["cell", "branch", "framework", "build dependencies"]
    assert inputs(build={"timeout": 5, "before": []}, audit={"waive": ["glibc"]}, test={"gpus": 8}) == inputs()
    changed = inputs(build={"env": {"A": "1"}}, package={"local-version": "a"})
    assert changed.keys() - inputs().keys() == {"build.env", "package.local-version"}
    # Published records hold these, so they may never change.
    assert [changed[name][:12] for name in ("cell", "build.env")] == ["61702fe7e4da", "1ffee5b634b5"]


def test_no_digest_shows_a_secret_or_wheelgrids_recipe_yet_the_local_cache_is_never_stale(
    checkout, place, machine, tmp_path
):
    published = make_run(checkout, place, settings={"build": {"image": "theirs"}})
    cell, wheel = published.plan.cells[0], published.record.wheel

    def context(secret="first secret", base="theirs@1", dockerfile="1"):
        host = replace(machine, runner=Runner(env={"HUB_TOKEN": secret}), cache=Cache(tmp_path / "cache", OPEN_SCOPE))
        recipe = Recipe(arch="x86_64", base=base, dockerfile=dockerfile, debian_packages=(), toolchains={})
        image = f"default:{base}{dockerfile}"
        lock = Lock(cells={}, recipes={image: recipe})
        return Run(published.folder, published.plan, lock, checkout, host, DockerRuntime(host)), image

    def changed(**change):
        pair = (context(), context(**change))
        return differing(*(build_inputs(run, cell, None, Environment(image=i, glibc="2.36"), {}) for run, i in pair))

    assert changed(secret="second secret") == []
    assert changed(dockerfile="2") == ["default image"]
    assert changed(base="theirs@2") == ["default image", "image"]
    keep_wheel(context()[0].machine, wheel, published.wheel)
    assert find_wheel(context()[0], cell, wheel.key) == wheel
    assert find_wheel(context(secret="second secret")[0], cell, wheel.key) is None


def test_a_push_that_changes_only_a_note_uploads_nothing_after_an_upgrade(project, tmp_path):
    bucket, upgraded = tmp_path / "bucket", tmp_path / "upgraded"
    build = {"before": ["git rev-parse HEAD | sed 's/^/# /' >tiny/head.py", "! env | grep -q ACCESS_KEY"]}
    package = {"inputs": ["csrc", "tiny", "setup.py", "pyproject.toml"]}
    entry = {"to": bucket.as_uri(), "branches": ["main"], "require": "built", "credentials": "public"}
    project.runner["pass-env"] = ["BOS_*", "HUB_TOKEN"]
    project.env |= {"BOS_SECRET_ACCESS_KEY_PUBLIC": "kept from builds", "HUB_TOKEN": "the first secret"}
    project.configure(package=package, build=build, publish=[entry]).commit()
    first = project.wheelgrid("run", "--no-test", *PUSH).record()["wheel"]
    files = {path: path.stat().st_mtime_ns for path in bucket.rglob("*") if path.is_file()}

    for name in ("src/wheelgrid", "images"):
        shutil.copytree(REPOSITORY / name, upgraded / name)
    with (upgraded / "src/wheelgrid/inside/build/building.py").open("a") as file:
        file.write("# A later release.\n")
    project.write({"NOTES": ""}).configure(build={"timeout": 999}).commit()
    env = {"PYTHONPATH": str(upgraded / "src"), "HUB_TOKEN": "the second secret"}
    result = project.wheelgrid("run", "--no-test", *PUSH, env=env)
    second = result.record()["wheel"]
    assert (second["name"], second["rebuilt_because"]) == (first["name"], ["wheelgrid"])
    assert second["sha256"] != first["sha256"]
    assert "already published from the same inputs" in result.out
    assert {path: path.stat().st_mtime_ns for path in bucket.rglob("*") if path.is_file()} == files
