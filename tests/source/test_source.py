import json
import os
import shutil
import subprocess
import sys

import pytest
from support.project import CELL, git

from wheelgrid.base.errors import InfrastructureError
from wheelgrid.source.copy import copy_source, files_in
from wheelgrid.source.state import take_snapshot


def contents(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_mode) for path in folder.rglob("*") if not path.is_dir()}


def copy_of(root, target):
    snapshot = take_snapshot(root)
    patch = target.with_suffix(".patch")
    patch.write_bytes(snapshot.patch)
    copy_source(root, snapshot.source, patch, target)
    return snapshot


@pytest.fixture
def with_submodule(project, tmp_path):
    library = project.at(tmp_path / "library").write({"lib.h": "one\n"})
    git(library.root, "init", "-q")
    library.commit()
    git(project.root, "submodule", "add", "-q", library.root, "third party/lib")
    project.commit()
    return project


def test_the_copy_has_every_uncommitted_change_and_the_checkout_is_not_written_to(with_submodule, tmp_path):
    root = with_submodule.root
    git(root, "tag", "-a", "v1.0", "-m", "v1.0")
    git(root, "config", "http.extraheader", "AUTHORIZATION: token")
    with_submodule.write({"nouveau é.txt": "new\r\n", "dist/stale.whl": "", "third party/lib/lib.h": "two\n"})
    with_submodule.write({"third party/lib/new.h": "new\n", "staged.txt": "staged\n"})
    git(root, "add", "staged.txt")
    (root / "binary").write_bytes(bytes(range(256)))
    (root / "link").symlink_to("binary")
    (root / "setup.py").chmod(0o755)
    (root / "csrc/core.c").unlink()
    before = contents(root)
    copy = tmp_path / "copy"
    snapshot = copy_of(root, copy)
    assert contents(root) == before
    assert (
        files_in(copy)
        == sorted(snapshot.files)
        == [f for f in files_in(root) if f not in ("dist/stale.whl", "third party/lib/.git")]
    )
    assert all((copy / name).read_bytes() == (root / name).read_bytes() for name in files_in(copy))
    assert os.access(copy / "setup.py", os.X_OK)
    assert (copy / "link").is_symlink()
    assert git(copy, "describe", "--dirty") == "v1.0-dirty"
    assert git(copy, "rev-parse", "--abbrev-ref", "HEAD") == "main"
    assert git(copy, "submodule", "status").startswith(git(root / "third party/lib", "rev-parse", "HEAD"))
    assert "AUTHORIZATION" not in (copy / ".git/config").read_text()
    assert not snapshot.source.clean


def test_a_moved_submodule_makes_the_checkout_dirty(with_submodule):
    assert take_snapshot(with_submodule.root).source.clean
    moved = with_submodule.at(with_submodule.root / "third party/lib").commit()
    git(with_submodule.root, "add", "third party/lib")
    source = take_snapshot(with_submodule.root).source
    assert (source.clean, source.submodules) == (False, {"third party/lib": moved})


def test_a_submodule_that_was_never_checked_out_is_named_with_the_command(with_submodule):
    clone = with_submodule.clone("clone")
    assert clone.wheelgrid("build", code=1).cause() == (
        "The submodule third party/lib was never checked out.\nRun: git submodule update --init --recursive"
    )
    clone.configure(package={"optional-submodules": ["third party"]}).wheelgrid("build")


@pytest.mark.parametrize("kind", ["worktree", "shallow", "detached", "autocrlf"])
def test_every_kind_of_checkout_is_copied(project, tmp_path, kind):
    project.commit("second")
    root = tmp_path / "chéck out"
    if kind == "worktree":
        git(project.root, "worktree", "add", "-q", "-b", "topic", root)
    else:
        options = {"shallow": ["--depth=1"], "autocrlf": ["--config=core.autocrlf=true"]}.get(kind, [])
        project.clone(root.name, *options)
    if kind == "detached":
        git(root, "checkout", "-q", "--detach")
        project.at(root).commit("on no branch")
    (root / "extra.txt").write_text("extra\n")
    snapshot = copy_of(root, tmp_path / "copy")
    assert git(tmp_path / "copy", "rev-parse", "HEAD") == git(root, "rev-parse", "HEAD")
    assert git(tmp_path / "copy", "status", "--short") == "?? extra.txt"
    assert (tmp_path / "copy/setup.py").read_bytes() == (project.root / "setup.py").read_bytes()
    assert snapshot.source.shallow == (kind == "shallow")


def test_a_commit_that_the_clone_lacks_is_named(project, tmp_path):
    clone = project.clone("clone")
    commit = project.commit("later")
    with pytest.raises(InfrastructureError, match=f"lacks the commit {commit}"):
        copy_source(clone.root, take_snapshot(project.root).source, tmp_path / "none", tmp_path / "copy")


def pull_request(project, head, **payload):
    path = project.root.parent / "event.json"
    path.write_text(json.dumps({"pull_request": {"head": {"sha": head}, **payload}}))
    names = {"GITHUB_EVENT_NAME": "pull_request_target", "GITHUB_EVENT_PATH": str(path)}
    return {"GITHUB_ACTIONS": "true", "GITHUB_SHA": git(project.root, "rev-parse", "main"), **names}


def test_a_checkout_of_another_commit_than_the_one_under_review_stops_the_run(project):
    git(project.root, "checkout", "-q", "-b", "topic")
    head = project.commit("under review")
    git(project.root, "checkout", "-q", "main")
    env = pull_request(project, head)
    assert f"is about {head[:12]}" in project.wheelgrid("plan", env=env, code=2).err
    git(project.root, "merge", "-q", "--no-ff", "--no-edit", "topic")
    project.clone("shallow-merge", "--depth=1").wheelgrid("plan", env=env)
    push = {"GITHUB_EVENT_NAME": "push", "GITHUB_REF": "refs/heads/main", "GITHUB_SHA": head}
    project.wheelgrid("plan", env=push, code=4)


def test_any_doubt_about_the_changes_runs_everything_and_says_why(project):
    base = project.configure(test={"when-changed": ["csrc/**"]}).commit()
    head = project.write({"notes.md": ""}).commit()

    def left_out(checkout, *arguments, **options):
        result = checkout.wheelgrid("plan", "--json", *arguments, **options)
        return list(result.json["cells"][0]["suites_left_out"]), " ".join(result.json["notes"])

    assert left_out(project, "--base", base) == (["default"], "")
    assert left_out(project, env=pull_request(project, head, base={"sha": base})) == (["default"], "")
    assert left_out(project) == ([], "Every suite runs: there is no --base to compare with.")
    assert "the clone is shallow" in left_out(project.clone("shallow", "--depth=1"), "--base", base)[1]
    assert "no known commit" in left_out(project, "--base", "0" * 40)[1]
    titled = pull_request(project, head, base={"sha": base}, title="Docs [Test All]")
    assert "title says [test all]" in left_out(project, env=titled)[1]
    result = project.wheelgrid("run", "--base", base)
    assert (result.record(CELL)["status"], result.read("run.json")["status"]) == ("untested", "untested")
    project.commit("Docs\n\n[test all]")
    assert left_out(project, "--base", base) == ([], "Every suite runs: a commit message says [test all].")


def test_the_copy_has_the_recorded_tags_whatever_became_of_them(project, tmp_path):
    root = project.root
    git(root, "tag", "-a", "v1", "-m", "one")
    git(root, "tag", "light")
    project.commit()
    described = [git(root, "describe", *options) for options in ([], ["--tags", "--match=light"])]
    recorded = take_snapshot(root).source
    git(root, "tag", "-f", "-a", "v1", "-m", "moved")
    git(root, "tag", "-d", "light")
    git(root, "tag", "-a", "v2", "-m", "later")
    copy_source(root, recorded, tmp_path / "none", copy := tmp_path / "copy")
    assert [git(copy, "describe", *options) for options in ([], ["--tags", "--match=light"])] == described
    assert take_snapshot(copy).source.tags == recorded.tags


def test_refs_count_by_name_and_place_and_the_same_in_a_clone(project):
    def digest(checkout=project):
        return take_snapshot(checkout.root).source.other_branches_sha256

    git(project.root, "branch", "one")
    project.commit()
    git(project.root, "branch", "two")
    git(project.root, "branch", "develop", "one")
    project.commit()
    seen = [digest()]
    assert digest(project.clone("clone")) == seen[0]
    git(project.root, "branch", "-f", "develop", "two")
    seen.append(digest())
    git(project.root, "tag", "aside", git(project.root, "commit-tree", "HEAD^{tree}", "-m", "in no history"))
    assert len({*seen, digest()}) == 3


def test_files_of_git_lfs_reach_the_copy_whole(with_submodule, tmp_path):
    if not shutil.which("git-lfs"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("git-lfs is not installed")
    project, inner = with_submodule, with_submodule.at(with_submodule.root / "third party/lib")
    for checkout in (inner, project):
        git(checkout.root, "lfs", "install", "--local")
        git(checkout.root, "lfs", "track", "*.bin")
        checkout.write({"weights.bin": f"of {checkout.root.name}", "edited.bin": "before"}).commit()
    assert git(project.root, "show", "HEAD:weights.bin").startswith("version https://")
    clean = copy_of(project.root, copy := tmp_path / "clean").source
    assert (copy / "weights.bin").read_text() == "of checkout"
    assert (copy / "third party/lib/weights.bin").read_text() == "of lib"
    assert git(copy, "-c", "filter.lfs.process=", "-c", "filter.lfs.clean=", "status", "--short") == ""

    project.write({"edited.bin": "after the edit"})
    copy_of(project.root, copy := tmp_path / "edited")
    assert (copy / "edited.bin").read_text() == "after the edit"
    copy_source(project.root, clean, tmp_path / "none", copy := tmp_path / "replayed")
    assert (copy / "edited.bin").read_text() == "before"
    shutil.rmtree(project.root / ".git/lfs/objects")
    with pytest.raises(InfrastructureError, match=r"lacks the Git LFS content of edited\.bin"):
        copy_source(project.root, clean, tmp_path / "none", tmp_path / "gone")


def test_a_ref_that_is_not_utf8_is_named(project):
    git(project.root, "tag", os.fsdecode(b"caf\xe9"))
    assert r"The name 'caf\udce9' is not UTF-8 text." in project.wheelgrid("plan", code=2).err


@pytest.mark.slow
def test_copying_a_checkout_takes_less_memory_than_it_holds(tmp_path):
    git(tmp_path, "init", "-q", "origin")
    origin, stream = tmp_path / "origin", [b"commit refs/heads/big\ncommitter a <a@example.invalid> 0 +0000\ndata 0\n"]
    stream += (b"M 644 inline %d\ndata 200000\n%s\n" % (n, os.urandom(200_000)) for n in range(800))
    subprocess.run(
        ["git", "-C", origin, "-c", "core.compression=0", "fast-import", "--quiet", "--depth=0"],
        input=b"".join(stream),
        check=True,
    )
    script = """
import pathlib, resource, sys
from wheelgrid.model.records import Source
from wheelgrid.source.copy import copy_source
here = pathlib.Path.cwd()
copy_source(here / "origin", Source(commit=sys.argv[1], commit_time=0), None, here / "copy")
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
    kilobytes = subprocess.check_output([sys.executable, "-c", script, git(origin, "rev-parse", "big")], cwd=tmp_path)
    assert (len(list((tmp_path / "copy").iterdir())), int(kilobytes) < 120_000) == (801, True)
    shutil.rmtree(tmp_path)
