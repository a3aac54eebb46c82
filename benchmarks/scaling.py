"""Times `wheelgrid plan`, `wheelgrid lock` and `nox -l`, with their peak memory, for 26 and for 260 cells."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = {
    "wheelgrid plan": ["wheelgrid", "plan"],
    "wheelgrid lock": ["wheelgrid", "lock"],
    "nox -l": ["nox", "-l"],
}
MATRIX = """\
matrix = {{ cuda = ["cu129", "cu130"], python = "3.12", flavor = {flavors} }}
build = {{ gpu-archs = ["8.0", "9.0"], env.FLAVOR = "{{flavor}}" }}
test.suites = {{ single.paths = "tests", multi = {{ paths = "tests", gpus = 2 }} }}
override = [{{ when.cuda = "cu130", build.requires-extra = ["ninja"] }}]
"""


def measure(command: list[str], checkout: Path) -> tuple[float, float]:
    env = {**os.environ, "WHEELGRID_CACHE": str(checkout.parent / "cache")}
    env.pop("WHEELGRID_RUN", None)
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", *command], cwd=checkout, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.monotonic() - started, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "checkout")
        (checkout / "tests").mkdir(parents=True)
        (checkout / "tests/test_a.py").touch()
        (checkout / "noxfile.py").write_text("import wheelgrid.nox\n\nwheelgrid.nox.register()\n")
        commit = (
            "git init -q && git add . && git -c user.name=bench -c user.email=bench@example.invalid commit -qm bench"
        )
        subprocess.run(commit, shell=True, cwd=checkout, check=True)
        for cells in (26, 260):
            flavors = json.dumps([f"f{number}" for number in range(cells // 2)])
            (checkout / "wheelgrid.toml").write_text(MATRIX.format(flavors=flavors))
            for name, command in COMMANDS.items():
                seconds, megabytes = zip(*(measure(command, checkout) for _ in range(5)), strict=True)
                print(f"{name:16}{cells:4} cells {statistics.median(seconds):6.2f} s {max(megabytes):5.0f} MB")


if __name__ == "__main__":
    main()
