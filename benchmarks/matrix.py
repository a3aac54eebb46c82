"""Times wheelgrid against cibuildwheel, plain and tuned: ops/ on cu130 for four Pythons, in one image.

It needs a Docker engine, the docker command, and a machine that is otherwise idle.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import uv
from packaging.utils import canonicalize_name

from wheelgrid.base.files import sha256_of_file
from wheelgrid.environment.images.make import default_image
from wheelgrid.environment.images.recipe import default_recipe
from wheelgrid.environment.runtime.engine import connect
from wheelgrid.machine.cache.store import OPEN_SCOPE, Cache
from wheelgrid.machine.host import Machine
from wheelgrid.machine.network import Network
from wheelgrid.model.config.runner import read_runner

REPOSITORY = Path(__file__).parent.parent
PYTHONS = ("3.10", "3.11", "3.12", "3.13")
PADDLE = "3.3.1"
IMAGE = "wheelgrid-bench:latest"
CASES = ("cold", "edit", "nightly", "unchanged")
TOOLS = ("wheelgrid", "plain", "tuned")

MATRIX = """\
package.path = "ops"
matrix = {{ cuda = "cu130", python = {pythons} }}
framework = {{ package = "paddlepaddle", index = "{wheels}" }}
build = {{ image = "{image}", gpu-archs = ["8.0", "9.0"] }}
test = {{ paths = "ops/tests/cpu", requires = "numpy", gpus = 0 }}
"""
SHARED = {
    "CIBW_BUILD": " ".join(f"cp{python.replace('.', '')}-manylinux_x86_64" for python in PYTHONS),
    "CIBW_MANYLINUX_X86_64_IMAGE": IMAGE,
    "CIBW_DEPENDENCY_VERSIONS": "latest",
    "CIBW_REPAIR_WHEEL_COMMAND": "",
    "CIBW_TEST_REQUIRES": "pytest numpy",
}
BOTH_VARIABLES = f"PADDLE_CUDA_ARCH_LIST='8.0;9.0' MAX_JOBS={len(os.sched_getaffinity(0))}"
PLAIN = {
    "CIBW_BEFORE_BUILD": "pip install paddlepaddle setuptools",
    "CIBW_BUILD_FRONTEND": "pip; args: --no-build-isolation",
    # Paddle's builder would otherwise pick up the image's ccache by itself.
    "CIBW_ENVIRONMENT": f"{BOTH_VARIABLES} PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels CCACHE_DISABLE=1",
}
TUNED = {
    # Paddle at one path and one set of flags for every Python, so that ccache hits across them.
    "CIBW_BEFORE_BUILD": "rm -rf /opt/site {package}/build && "
    "uv pip install --target /opt/site paddlepaddle setuptools",
    "CIBW_BUILD_FRONTEND": "uv; args: --no-build-isolation",
    "CIBW_ENVIRONMENT": f"{BOTH_VARIABLES} UV_OFFLINE=1 UV_CONFIG_FILE=/state/uv.toml UV_CACHE_DIR=/state/uv "
    "UV_LINK_MODE=copy PYTHONPATH=/opt/site CCACHE_DIR=/state/ccache CXX=/usr/lib/ccache/g++ "
    "CXXFLAGS='-O2 -DNDEBUG -fPIC' CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime "
    "CCACHE_STATSLOG=/state/ccache.log",
    "CIBW_TEST_ENVIRONMENT": "PYTHONPATH=",
}


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkout, self.wheels, self.state = (folder / name for name in ("checkout", "wheels", "state"))
        self.env = {**os.environ, "WHEELGRID_CACHE": str(folder / "cache")}
        self.env.pop("WHEELGRID_RUN", None)
        self.seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def prepare(self) -> None:
        self._make_image()
        self.state.mkdir()
        (self.state / "uv.toml").write_text('no-index = true\nfind-links = ["/wheels"]\n')
        for python in PYTHONS:
            # pip judges markers by its own Python, so what only 3.10 needs is named here.
            wanted = [f"paddlepaddle=={PADDLE}", "setuptools", "pytest-xdist", "virtualenv", "exceptiongroup", "tomli"]
            options = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={self.wheels}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)
        self._make_index()
        shutil.copytree(REPOSITORY / "ops", self.checkout / "ops", ignore=shutil.ignore_patterns("build", "__py*"))
        matrix = MATRIX.format(pythons=json.dumps(PYTHONS), wheels=self.wheels, image=IMAGE)
        (self.checkout / "wheelgrid.toml").write_text(matrix)
        self._run(["git", "init", "-q"])
        self.commit()

    def warm_up(self) -> None:
        print("Warming downloads", file=sys.stderr)
        self.wheelgrid(tests=True)
        warm = (
            "for p in /opt/python/cp31*; do uv pip install -p $p --target /tmp/$p paddlepaddle pytest setuptools; done"
        )
        uv_settings = ["-e", "UV_CONFIG_FILE=/state/uv.toml", "-e", "UV_CACHE_DIR=/state/uv"]
        self._run(["docker", "run", "--rm", *self._docker_options(), *uv_settings, IMAGE, "sh", "-ec", warm])

    def _make_index(self) -> None:
        """cibuildwheel takes its packages from the folder; wheelgrid gets the same files as its default index."""
        for wheel in self.wheels.glob("*.whl"):
            page = self.folder / "index" / canonicalize_name(wheel.name.split("-")[0]) / "index.html"
            page.parent.mkdir(parents=True, exist_ok=True)
            with page.open("a") as links:
                links.write(f'<a href="{wheel.as_uri()}#sha256={sha256_of_file(wheel)}">{wheel.name}</a>\n')
        self.env["UV_DEFAULT_INDEX"] = (self.folder / "index").as_uri()

    def _make_image(self) -> None:
        runner = read_runner(Path(named) if (named := os.environ.get("WHEELGRID_RUNNER")) else None)
        cache = Cache(self.folder / "cache", OPEN_SCOPE)
        machine = Machine(os.environ, runner, cache, Network.of(runner, os.environ), lambda _: None, threading.Event())
        client = connect(machine)
        base = default_image(client, machine, default_recipe("x86_64", "cu130"))
        # cibuildwheel runs its own helpers with the Python at this path.
        dockerfile = f"FROM {base}\nRUN ln -s cp312-cp312 /opt/python/cp39-cp39"
        client.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=IMAGE, network_mode="none", rm=True)

    def commit(self) -> None:
        self._run(["git", "add", "-A"])
        self._run(["git", "-c", "user.name=bench", "-c", "user.email=bench@example.invalid", "commit", "-qm", "bench"])

    def measure(self, case: str, *tools: str) -> None:
        for tool in tools:
            tests = case != "unchanged"
            started = time.monotonic()
            note = self.wheelgrid(tests=tests) if tool == "wheelgrid" else self.cibuildwheel(tool, tests=tests)
            self.seconds[case][tool].append(time.monotonic() - started)
            print(f"{case:10}{tool:10}{self.seconds[case][tool][-1]:7.1f} s  {note}", file=sys.stderr, flush=True)

    def repetition(self, number: int) -> None:
        for kind in ("objects", "wheels"):
            shutil.rmtree(self.folder / "cache" / OPEN_SCOPE / kind)
        self._as_root("rm -rf /state/ccache")
        self.measure("cold", *TOOLS)
        self.measure("unchanged", *TOOLS)
        with (self.checkout / "ops/csrc/swiglu.cu").open("a") as kernel:
            kernel.write(f'extern "C" int edit_{number}() {{ return {number}; }}\n')
        self.commit()
        self.measure("edit", "wheelgrid", "tuned")
        nightlies = [with_version(wheel, f"{PADDLE}.post{number}") for wheel in self.wheels.glob("paddlepaddle-*")]
        self.measure("nightly", "wheelgrid", "tuned")
        for wheel in nightlies:
            wheel.unlink()
        # Plain cibuildwheel keeps nothing from one run to the next, so these cases are its cold run again.
        for case in ("edit", "nightly"):
            self.seconds[case]["plain"].append(self.seconds["cold"]["plain"][-1])

    def wheelgrid(self, *, tests: bool) -> str:
        command = [sys.executable, "-m", "wheelgrid", "run", "--json", "--runtime=docker", "--event=local"]
        cells = json.loads(self._run(command + ([] if tests else ["--no-test"])))["cells"]
        compiled = Counter(Path(source).name for cell in cells for source in cell["wheel"]["compiled"])
        steps: dict[str, float] = defaultdict(float)
        for span in (span for cell in cells for span in cell["timeline"]):
            steps[span["step"]] += span["seconds"]
        reused = sum(cell["wheel"]["reused"] for cell in cells)
        profile = ", ".join(f"{step} {seconds:.1f} s" for step, seconds in steps.items())
        return f"{reused} wheels reused; compiled {dict(compiled)}; summed over cells: {profile}"

    def cibuildwheel(self, tool: str, *, tests: bool) -> str:
        engine = f"docker; create_args: {' '.join(self._docker_options())}; disable_host_mount: true"
        env = {**SHARED, **(PLAIN if tool == "plain" else TUNED), "CIBW_CONTAINER_ENGINE": engine}
        env["CIBW_TEST_COMMAND"] = "pytest {project}/ops/tests/cpu" if tests else ""
        self._run([sys.executable, "-m", "cibuildwheel", "--output-dir", str(self.folder / "out"), "ops"], env)
        log = self.state / "ccache.log"
        lines = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return f"ccache: {sum(line.endswith('_cache_hit') for line in lines)} hits, {lines.count('cache_miss')} misses"

    def _docker_options(self) -> list[str]:
        mounts = (f"{self.wheels}:/wheels:ro", f"{self.state}:/state", f"{uv.find_uv_bin()}:/usr/local/bin/uv:ro")
        return ["--network=none", *(f"--volume={mount}" for mount in mounts)]

    def _as_root(self, command: str) -> None:
        """cibuildwheel's containers run as root, and so own what they leave."""
        self._run(["docker", "run", "--rm", *self._docker_options(), IMAGE, "sh", "-c", command])

    def clean_up(self) -> None:
        self._as_root("rm -rf /state/*")

    def _run(self, command: list[str], env: dict[str, str] | None = None) -> str:
        ended = subprocess.run(command, cwd=self.checkout, env=self.env | (env or {}), capture_output=True, text=True)
        if ended.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{ended.stdout[-4000:]}{ended.stderr[-4000:]}")
        return ended.stdout


def with_version(wheel: Path, version: str) -> Path:
    """A new framework wheel with the same headers. Only its metadata, which comes last, is written anew."""
    target = shutil.copyfile(wheel, wheel.with_name(wheel.name.replace(PADDLE, version)))
    old, new = f"paddlepaddle-{PADDLE}.", f"paddlepaddle-{version}."
    with zipfile.ZipFile(target, "a") as archive:
        first = min(member.header_offset for member in archive.infolist() if member.filename.startswith(old))
        tail = [(member, archive.read(member)) for member in archive.infolist() if member.header_offset >= first]
        archive.filelist = [member for member in archive.filelist if member.header_offset < first]
        archive.NameToInfo, archive.start_dir = {member.filename: member for member in archive.filelist}, first
        for member, data in tail:
            if member.filename.endswith(("dist-info/METADATA", "dist-info/RECORD")):
                data = data.decode().replace(old, new).replace(f"\nVersion: {PADDLE}", f"\nVersion: {version}").encode()
            member.filename = member.filename.replace(old, new)
            archive.writestr(member, data)
    return target


def report(bench: Bench, repeats: int, json_file: Path | None) -> None:
    """After each repetition, since the whole takes long."""
    medians = {c: {t: round(statistics.median(bench.seconds[c][t]), 2) for t in TOOLS} for c in CASES}
    print(f"\nMedians of {repeats}:\n| Case | wheelgrid | plain | tuned | of plain | of tuned |\n{'|---' * 6}|")
    for case, row in medians.items():
        ratios = (f"{row['wheelgrid'] / row[tool]:.3f}" for tool in ("plain", "tuned"))
        print(f"| {' | '.join((case, *(f'{row[tool]:.1f} s' for tool in TOOLS), *ratios))} |", flush=True)
    if json_file:
        json_file.write_text(json.dumps(medians, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the median seconds here")
    parser.add_argument("--repeats", type=int, default=3, metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="wheelgrid-bench-") as folder:
        bench = Bench(Path(folder))
        bench.prepare()
        try:
            bench.warm_up()
            for number in range(1, arguments.repeats + 1):
                bench.repetition(number)
                report(bench, number, arguments.json)
        finally:
            bench.clean_up()


if __name__ == "__main__":
    main()
