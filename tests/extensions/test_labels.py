import subprocess
import sys

from support.wheels import make_framework

from wheelgrid.model.wheelfile import read_metadata


def pip_resolves(*wheels):
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    command = [*pip, "--dry-run", "--no-index", "--ignore-installed", *wheels]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_labelled_and_pinned_wheel_installs_only_beside_its_nightly(project, index, tmp_path):
    nightly = make_framework(index.folder, "2.0.dev20260701+93ecba8")
    project.configure(package={"local-version": "{cuda}.fw{framework_version}", "pin-framework": True}).commit()
    result = project.wheelgrid("run")
    assert result.record()["status"] == "passed"
    wheel = result.wheel()
    metadata = read_metadata(wheel, wheel.name)
    assert wheel.name.split("-")[1] == metadata.version == "1.0+cpu.fw2.0.dev20260701.93ecba8"
    assert metadata.requires == ("tinyfw==2.0.dev20260701+93ecba8",)

    assert pip_resolves(wheel, nightly).returncode == 0
    for other in ("2.0.dev20260702+93ecba8", "2.0.dev20260701+1111111"):
        assert "conflicting dependencies" in pip_resolves(wheel, make_framework(tmp_path, other)).stderr
