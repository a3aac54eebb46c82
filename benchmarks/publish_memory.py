"""Peak memory of publishing one large wheel.

    python benchmarks/publish_memory.py [--megabytes 1024] [--weed PATH]

Each publish runs in a process of its own, against the tests' loopback servers. The BOS stand-in holds the
wheel twice in this process's memory. S3 is measured only if the SeaweedFS binary is given.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from wheelgrid.base.files import sha256_of_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from steps.publish.runs import Place, commit, make_run
from support.bos_server import BosServer
from support.s3_server import S3Server, seaweedfs

# VmHWM starts afresh with the program, whereas ru_maxrss inherits the parent's peak.
PUBLISHER = """
import os, re, sys
from pathlib import Path
from wheelgrid.model.event import Event
from wheelgrid.steps.publish.step import publish
from wheelgrid.model.runfolder import RunFolder

folder, checkout = map(Path, sys.argv[1:])
result = publish(RunFolder(folder), Event("push", "refs/heads/main"), checkout, os.environ, lambda _: None)
assert any(address.endswith(".whl") for address in result.written)
print(re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())[1])
"""


def measure(checkout: Path, place: Place, megabytes: int) -> dict[str, int]:
    run = make_run(checkout, place)
    noise = random.Random(0)
    with (
        zipfile.ZipFile(run.wheel, "a") as wheel,
        wheel.open("demo_ops/large.so", "w", force_zip64=True) as member,
    ):
        for _ in range(megabytes):
            member.write(noise.randbytes(1 << 20))
    assert run.record.wheel
    run.change_record(wheel=run.record.wheel.changed(sha256=sha256_of_file(run.wheel)))
    command = [sys.executable, "-c", PUBLISHER, str(run.folder.path), str(checkout)]
    peak_kib = int(subprocess.check_output(command, env={"PATH": os.environ["PATH"], **place.keys}))
    wheel_bytes = run.wheel.stat().st_size
    run.wheel.unlink()
    return {"wheel_bytes": wheel_bytes, "peak_mb": round(peak_kib * 1024 / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1024, help="the wheel's size in MiB")
    parser.add_argument("--weed", type=Path, help="the SeaweedFS binary")
    options = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch, "checkout")
        commit(checkout)
        results = {"folder": measure(checkout, Place(f"file://{scratch}/bucket/"), options.megabytes)}
        with BosServer() as bos:
            results["bos"] = measure(checkout, Place("bos://wheels/", bos.endpoint, bos.keys), options.megabytes)
            bos.objects.clear()
        if options.weed:
            with seaweedfs(options.weed.absolute(), Path(scratch, "seaweedfs")) as port, S3Server(port) as s3:
                results["s3"] = measure(checkout, Place("s3://wheels/", s3.endpoint, s3.keys), options.megabytes)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
