"""scripts/docker-engine, on a real engine of its own."""

import io
import os
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import docker
import pytest
from support.project import REPOSITORY

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="starting an engine needs root")


def script(action, folder):
    done = subprocess.run([REPOSITORY / "scripts" / "docker-engine", action, folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def mounts_in(folder):
    return [line for line in Path("/proc/self/mounts").read_text().splitlines() if f" {folder}/" in line]


@pytest.fixture
def folder(engine):
    if not shutil.which("dockerd", path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        pytest.skip("the engine of these tests is not this machine's dockerd")
    path = Path(tempfile.mkdtemp(prefix="wg", dir="/var/tmp"))
    yield path
    script("stop", path)
    shutil.rmtree(path)


def run_a_container(folder):
    program = folder / "answer"
    subprocess.run(["g++", "-static", "-xc++", "-", "-o", program], input=b"int main() { return 42; }", check=True)
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(program, "answer")
    client = docker.DockerClient(f"unix://{folder}/docker.sock")
    client.api.import_image_from_data(layer.getvalue(), repository="answer")
    # The host's network makes the engine mount a namespace, which it never unmounts.
    container = client.containers.run("answer", ["/answer"], network_mode="host", detach=True)
    assert container.wait()["StatusCode"] == 42
    client.close()


def test_an_engine_starts_again_after_a_kill_and_after_a_stop(folder):
    script("start", folder)
    run_a_container(folder)

    pid = int((folder / "pid").read_text())
    os.kill(pid, signal.SIGKILL)
    while Path(f"/proc/{pid}/exe").exists():
        time.sleep(0.05)
    script("start", folder)
    run_a_container(folder)

    script("stop", folder)
    assert mounts_in(folder) == []
    script("start", folder)
    run_a_container(folder)
