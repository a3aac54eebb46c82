"""Check the kernels that wheelgrid reads in two wheels against cuobjdump, and time the diff against dumping both.

python benchmarks/diff.py --cuobjdump /usr/local/cuda/bin/cuobjdump OLD.whl NEW.whl
"""

import argparse
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# Only the last two hold the code, and so could tell whether a kernel changed.
DUMPS = ("-res-usage", "-elf", "-sass")
FIGURES = ("REG", "SHARED", "CONSTANT", "STACK")


def libraries(wheel: Path) -> Iterator[tuple[str, Path]]:
    """Unpacks each library in turn, as anyone must who gives a wheel to cuobjdump."""
    with zipfile.ZipFile(wheel) as archive:
        for member in (name for name in archive.namelist() if re.search(r"\.so(\.|$)", name)):
            with tempfile.TemporaryDirectory() as folder:
                yield member, Path(archive.extract(member, folder))


def failed(status: int, errors: str) -> bool:
    """cuobjdump also exits non-zero for a library that has no kernels."""
    return status != 0 and "does not contain device code" not in errors


def dumped_kernels(cuobjdump: Path, library: Path) -> Counter:
    from wheelgrid.steps.audit.readers.kernels import without_module_ids

    found = Counter()
    dump = subprocess.run([cuobjdump, "-res-usage", "-symbols", "-ptx", library], capture_output=True, text=True)
    if failed(dump.returncode, dump.stderr):
        print(f"  {library.name}: cuobjdump gave up part way; try an older one")
    for image in re.split(r"(?m)^Fatbin (?=\w+ code)", dump.stdout)[1:]:
        arch = re.search(r"arch = sm_(\d+)", image)[1]
        found.update((f"compute_{arch}", without_module_ids(n)) for n in re.findall(r"\.entry\s+([\w$]+)", image))
        # Functions that are no kernels are listed too. cuobjdump 13.5 leaves out the prefix.
        entries = set(re.findall(r"\b(?:STO_)?ENTRY +(\S+)", image))
        for name, line in re.findall(r"Function (\S+):\n(.*)", image):
            if name in entries:
                figures = (sum(map(int, re.findall(rf"{key}(?:\[\d+\])?:(\d+)", line))) for key in FIGURES)
                found[(f"sm_{arch}", without_module_ids(name), *figures)] += 1
    return found


def check(wheel: Path, cuobjdump: Path) -> bool:
    from wheelgrid.steps.audit.readers.contents import read_wheel

    code, agreed, total = read_wheel(wheel, seen={}, scripts=False).gpu_code, True, Counter()
    for member, library in libraries(wheel):
        # Versions of cuobjdump disagree on a target's suffix.
        ours = Counter(
            (arch.rstrip("af"), k.name, *((k.registers, k.shared, k.constant, k.stack or 0) if arch[0] == "s" else ()))
            for unit in (code[member].units if member in code else ())
            for arch, kernels in unit.items()
            for k in kernels
        )
        theirs = dumped_kernels(cuobjdump, library)
        total.update(key[0].partition("_")[0] for key in ours.elements())
        for who, extra in (("wheelgrid", ours - theirs), ("cuobjdump", theirs - ours)):
            if extra:
                agreed = False
                print(f"  {member}: {extra.total()} only in {who}, such as {next(iter(extra))}")
    verdict = "agree" if agreed else "DISAGREE"
    print(f"{wheel.name}: {total['sm']} SASS and {total['compute']} PTX kernels {verdict}", flush=True)
    return agreed


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_diff(wheels: list[Path]) -> tuple[float, int]:
    command = [sys.executable, "-m", "wheelgrid", "diff", "--json", *wheels]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def time_dump(wheels: list[Path], cuobjdump: Path, flag: str, patience: float) -> str:
    """Says how many CPU seconds the dump took, or that it failed or was stopped after `patience` seconds."""
    start, deadline = cpu_seconds(), time.monotonic() + patience
    # cuobjdump looks for nvdisasm on PATH.
    env = {**os.environ, "PATH": f"{cuobjdump.parent}:{os.environ['PATH']}"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    for wheel in wheels:
        for _, library in libraries(wheel):
            with subprocess.Popen([cuobjdump, flag, library], env=env, process_group=0, **quiet) as dump:
                try:
                    _, errors = dump.communicate(timeout=max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    os.killpg(dump.pid, signal.SIGKILL)
                    dump.wait()
                    return f"stopped after {cpu_seconds() - start:.1f} s of CPU"
            if failed(dump.returncode, errors):
                return f"failed on {library.name}: {errors.strip()}"
    return f"{cpu_seconds() - start:.1f} s of CPU"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", nargs=2, type=Path)
    parser.add_argument("--cuobjdump", type=Path, help="without it, only the diff is measured")
    parser.add_argument("--patience", type=float, default=60, help="seconds after which a dump is stopped")
    options = parser.parse_args()
    seconds, peak = time_diff(options.wheels)
    print(f"wheelgrid diff: {seconds:.1f} s of CPU, peak {peak / 1e6:.0f} MB", flush=True)
    if not options.cuobjdump:
        return 0
    for flag in DUMPS:
        print(f"cuobjdump {flag}: {time_dump(options.wheels, options.cuobjdump, flag, options.patience)}", flush=True)
    # Last, since a child's peak memory starts from its parent's.
    verdicts = [check(wheel, options.cuobjdump) for wheel in options.wheels]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
