"""Dependencies that have only an sdist or a git commit."""

import shutil
import tarfile

import pytest
from support.project import CELL, PROJECTS, git
from support.wheels import make_wheel, sha256

SETUP = "from setuptools import setup\nsetup(name={!r}, version={!r}, py_modules=[{!r}], install_requires={})\n"


def make_sdist(folder, name, version, files):
    root = folder.parent / "sources" / f"{name}-{version}"
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    folder.mkdir(exist_ok=True)
    with tarfile.open(sdist := folder / f"{root.name}.tar.gz", "w:gz") as archive:
        archive.add(root, root.name)
    return sdist


def pure(name, version, requires=()):
    return {"setup.py": SETUP.format(name, version, name, list(requires)), f"{name}.py": f"VERSION = {version!r}\n"}


def packages(result):
    return {pin["name"]: pin for pin in result.read("lock.json")["cells"][CELL]["suites"]["default"]["packages"]}


def test_the_lock_takes_only_allowed_sources_prefers_wheels_and_runs_nothing(project, tmp_path):
    more, trap = tmp_path / "more", f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    make_wheel(more, "leaf", "1", {})
    make_wheel(more, "both", "2", {})
    make_sdist(more, "both", "2", pure("both", "2"))
    make_sdist(more, "only", "3", pure("only", "3", ["leaf>1"]))
    info = "Metadata-Version: 2.1\nName: only\nVersion: 2\nRequires-Dist: leaf\n"
    fitting = make_sdist(more, "only", "2", {"setup.py": trap, "PKG-INFO": info})
    project.configure(package={"indexes": more}, test={"requires": ["only", "both"]})
    assert "Name it in package.build-from-source" in project.wheelgrid("lock", code=1).out

    pins = packages(project.configure(package={"build-from-source": ["Only", "both"]}).wheelgrid("lock"))
    assert (pins["only"]["version"], pins["only"]["source"]["origin"]["sha256"]) == ("2", sha256(fitting))
    assert (pins["leaf"]["version"], pins["both"]["source"]) == ("1", None)
    assert not (tmp_path / "ran").exists()

    other = packages(project.configure(build={"env": {"CFLAGS": "-O1"}}).wheelgrid("lock"))
    assert other["only"]["sha256"] != pins["only"]["sha256"], "another build must not be served the same wheel"
    gone = f"only @ git+{project.root.as_uri()}@nothing"
    assert "has no branch or tag 'nothing'" in project.configure(test={"requires": gone}).wheelgrid("lock", code=1).out


def test_an_sdist_and_a_git_commit_are_built_once_and_replayed_after_the_branch_has_moved(project, tmp_path):
    make_wheel(tmp_path / "more", "leaf", "1", {"leaf.py": ""})
    # Its requirement cannot be read without running it.
    files = {"setup.py": SETUP.format("only", "2", "only", "[str('leaf')]"), "only.py": "import leaf\n"}
    make_sdist(tmp_path / "more", "only", "2", files)
    upstream = project.at(tmp_path / "upstream")
    shutil.copytree(PROJECTS / "plain", upstream.root / "python")
    git(upstream.root, "init", "-q", "-b", "main")
    commit = upstream.write({"place": str(tmp_path)}).commit()
    requirement = f"plain @ git+{upstream.root.as_uri()}@main#subdirectory=python"
    project.edit("pyproject.toml", '["tinyfw"]', f'["tinyfw", "only>=2", "{requirement}"]')
    project.edit("tiny/__init__.py", "__all__", "import only, plain\nassert plain.twice(2) == 4\n__all__")
    package = {"indexes": tmp_path / "more", "build-from-source": ["only", "plain"]}
    project.configure(package=package, build={"env": {"PLACE": str(tmp_path)}}).commit()

    built = project.wheelgrid("build")
    assert packages(built)["plain"]["source"]["origin"]["commit"] == commit
    assert [built.log("build").count(f"Building {name} from") for name in ("only", "plain")] == [1, 1]

    def forget_built_wheels():
        for key in (pin["sha256"] for pin in packages(built).values() if pin["source"]):
            shutil.rmtree(f"{project.env['WHEELGRID_CACHE']}/open/downloads/{key}")

    forget_built_wheels()
    tested = project.wheelgrid("test", folder=built.folder)
    assert "Building" not in tested.log("test"), "a host that only tests takes the wheels from the run folder"

    upstream.write({"python/csrc/plain.c": "#error moved"}).commit()
    forget_built_wheels()
    again = project.wheelgrid("repro", tested.record_file(), code=None)
    assert again.record()["status"] == "passed"
    assert f"Building plain from git+{upstream.root.as_uri()}@{commit}#subdirectory=python" in again.log("build")
    assert project.wheelgrid("run", code=1).cause().startswith("The dependency plain cannot be built:")


@pytest.mark.shared_wheel
def test_a_zip_sdist_can_run_its_own_script(project, tmp_path):
    files = pure("zipped", "1") | {"configure": f"#!/bin/sh\n# {tmp_path}\n"}
    files["setup.py"] = f"import subprocess\nsubprocess.run('./configure', check=True)\n{files['setup.py']}"
    make_sdist(tmp_path / "more", "zipped", "1", files).unlink()
    (tmp_path / "sources/zipped-1/configure").chmod(0o755)
    shutil.make_archive(tmp_path / "more/zipped-1", "zip", tmp_path / "sources", "zipped-1")
    package = {"indexes": tmp_path / "more", "build-from-source": ["zipped"]}
    result = project.configure(package=package, test={"requires": ["zipped"]}).wheelgrid("build")
    assert list(result.folder.glob("cells/*/dependencies/*/zipped-1-*.whl"))
