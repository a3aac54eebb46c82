"""Times one cell of ops/ under this wheelgrid and another, in turn, to show what their checks cost.

Each run follows a new commit that changes no source, so it links, audits and tests, and compiles nothing.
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

RUN = ("run", "--runtime=docker", "--event=local", "--cell=cu130-py312-x86_64")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the other version's wheelgrid program")
    parser.add_argument("--repeats", type=int, default=7, metavar="N")
    arguments = parser.parse_args()
    programs = {"this": [sys.executable, "-m", "wheelgrid"], "other": [arguments.other]}
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with tempfile.TemporaryDirectory(prefix="wheelgrid-bench-") as folder:
        bench = Bench(Path(folder), SUBJECTS["ops"])
        bench.prepare()
        for _ in range(arguments.repeats + 1):
            bench.commit()
            for name, program in programs.items():
                env = bench.env | {"WHEELGRID_CACHE": f"{folder}/cache-{name}"}
                started = time.monotonic()
                subprocess.run([*program, *RUN], cwd=bench.checkout, env=env, check=True, capture_output=True)
                seconds[name].append(time.monotonic() - started)
    # The first run of each fills its cache.
    for name, (cold, *warm) in seconds.items():
        print(
            f"{name:6} median {statistics.median(warm):.1f} s, {min(warm):.1f} to {max(warm):.1f} s; cold {cold:.1f} s"
        )


if __name__ == "__main__":
    main()
