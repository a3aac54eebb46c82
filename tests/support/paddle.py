"""CPU Paddle under the GPU package's name and a nightly's version."""

import zipfile

from support.project import PYTHON

from wheelgrid.packages.download import download
from wheelgrid.packages.index import Target, list_wheels

RELEASE = "3.3.1"


def add_nightly(machine, folder, version, python=PYTHON):
    """Links the wheel into an index's folder. Repacking takes a while, so it is kept between test runs."""
    tag = "cp" + python.replace(".", "")
    name = f"paddlepaddle_gpu-{version}-{tag}-{tag}-linux_x86_64.whl"

    def fill(entry):
        ranks = Target(python, "x86_64", "2.36").tag_ranks()
        links = list_wheels(machine.network, machine.network.default_index, "paddlepaddle")
        (link,) = (link for link in links if link.pin.version == RELEASE and link.rank(ranks) is not None)
        _repack(download(machine, link.pin)[1], entry / name, version)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).symlink_to(machine.cache.obtain("test-nightlies", name, fill) / name)
    return folder / name


def _repack(wheel, target, version):
    old, new = f"paddlepaddle-{RELEASE}.", f"paddlepaddle_gpu-{version}."
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w") as nightly:
        for member in source.infolist():
            data = source.read(member)
            if member.filename.endswith(("dist-info/METADATA", "dist-info/RECORD")):
                data = data.replace(old.encode(), new.encode()).replace(
                    b"Name: paddlepaddle", b"Name: paddlepaddle-gpu"
                )
                data = data.replace(f"\nVersion: {RELEASE}".encode(), f"\nVersion: {version}".encode())
            info = zipfile.ZipInfo(member.filename.replace(old, new))
            info.external_attr = member.external_attr
            nightly.writestr(info, data)
