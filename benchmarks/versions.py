"""Times `plan` and one cell of ops/ under this wheelgrid and another, in turn, to show what their checks cost.

Each run of the cell follows a new commit that changes no source, so it links, audits and tests, and compiles nothing.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import Bench
from subjects import SUBJECTS

PLAN = ("plan", "--event=local")
RUN = ("run", "--runtime=docker", "--event=local", "--cell=cu130-py312-x86_64")


def timed(command: list[str], checkout: Path, env: dict[str, str]) -> float:
    started = time.monotonic()
    subprocess.run(command, cwd=checkout, env=env, check=True, capture_output=True)
    return time.monotonic() - started


def compare_plans(programs: dict[str, list[str]], bench: Bench, repeats: int) -> None:
    checkout, env = bench.checkout, bench.env
    rounds = [[timed([*program, *PLAN], checkout, env) for program in programs.values()] for _ in range(repeats)]
    this, other = map(statistics.median, zip(*rounds, strict=True))
    print(f"plan   median {this:.3f} s against {other:.3f} s: {this / other:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the other version's wheelgrid program")
    parser.add_argument("--repeats", type=int, default=7, metavar="N")
    parser.add_argument("--plans", type=int, default=100, metavar="N", help="how often each version plans")
    arguments = parser.parse_args()
    programs = {"this": [str(Path(sys.executable).with_name("wheelgrid"))], "other": [arguments.other]}
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with tempfile.TemporaryDirectory(prefix="wheelgrid-bench-") as folder:
        bench = Bench(Path(folder), SUBJECTS["ops"])
        bench.prepare()
        compare_plans(programs, bench, arguments.plans)
        for _ in range(arguments.repeats + 1):
            bench.commit()
            for name, program in programs.items():
                env = bench.env | {"WHEELGRID_CACHE": f"{folder}/cache-{name}"}
                seconds[name].append(timed([*program, *RUN], bench.checkout, env))
    # The first run of each fills its cache.
    for name, (cold, *warm) in seconds.items():
        print(
            f"{name:6} median {statistics.median(warm):.1f} s, {min(warm):.1f} to {max(warm):.1f} s; cold {cold:.1f} s"
        )


if __name__ == "__main__":
    main()
