"""Time the audit of each wheel, measure its peak memory, and compare its GPU targets with cuobjdump's.

python benchmarks/audit.py --cuobjdump /usr/local/cuda/bin/cuobjdump WHEEL...
"""

import argparse
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from wheelgrid.steps.audit.readers.contents import read_wheel
from wheelgrid.steps.audit.wheel import Expectation, audit_wheel


def measure(wheel: Path, expectation: Expectation, cache: Path | None) -> str:
    start = time.process_time()
    result = audit_wheel(wheel, expectation, cache)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    warnings = dict(Counter(finding.code for finding in result.findings if finding.severity == "warning"))
    figures = (
        f"{wheel.stat().st_size / 1e6:.1f} MB, {seconds:.2f} s of CPU, peak {peak / 1e6:.0f} MB, warnings: {warnings}"
    )
    return "\n".join([figures, *(f"  error {error.code}: {error.message}" for error in result.errors)])


def listed_targets(cuobjdump: Path, library: str) -> set[str]:
    output = ""
    # -all adds the PTX of relocatable code.
    for flags in (["-lelf"], ["-lptx", "-all"]):
        listed = subprocess.run([cuobjdump, *flags, library], capture_output=True, text=True)
        if "fatal" in listed.stderr:
            print(f"  {listed.stderr.strip()}", flush=True)
        output += listed.stdout
    found = re.findall(r"\.sm_([0-9]+[af]?)\.(cubin|ptx)$", output, re.MULTILINE)
    return {f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found}


def disagreements(wheel: Path, cuobjdump: Path) -> list[str]:
    contents = read_wheel(wheel)
    differences = []
    with zipfile.ZipFile(wheel) as archive:
        for member in contents.libraries:
            code = contents.gpu_code.get(member)
            targets = (*code.targets, *code.empty_targets) if code else ()
            # cuobjdump's list leaves the f off a cubin's name.
            ours = {target.removesuffix("f") if target.startswith("sm_") else target for target in targets}
            with tempfile.TemporaryDirectory() as folder:
                theirs = listed_targets(cuobjdump, archive.extract(member, folder))
            if ours != theirs:
                differences.append(f"{member}: audit only {ours - theirs}, cuobjdump only {theirs - ours}")
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--cuobjdump", type=Path)
    parser.add_argument("--framework", type=Path)
    parser.add_argument("--python", help="as a cell of this Python would, such as 3.11")
    parser.add_argument("--cache", type=Path, help="name a wheel twice to time it cold, then warm")
    options = parser.parse_args()
    expectation = Expectation(framework=options.framework, python=options.python)
    agreed = True
    # A new process for each task, so that one wheel's peak does not hide the next one's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for wheel in options.wheels:
            figures = pool.submit(measure, wheel, expectation, options.cache).result()
            print(f"{wheel.name}: {figures}", flush=True)
            if options.cuobjdump:
                differences = pool.submit(disagreements, wheel, options.cuobjdump).result()
                print("  " + ("\n  ".join(differences) or "agrees with cuobjdump"), flush=True)
                agreed &= not differences
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
