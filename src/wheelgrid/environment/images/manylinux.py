"""Arranging a GCC and the files of an older glibc into a compiler whose libraries meet a manylinux policy."""

import os
import shutil
from pathlib import Path

# The packages of the old C++ runtime. They hold the same files as the compiler's own, so they go into a subfolder.
OLD_RUNTIME, OLD_RUNTIME_FOLDER = ("libstdcxx-ng", "libgcc-ng"), "old"
# The folder to put first on PATH.
COMPILERS = "compilers"


def arrange_compiler(folder: Path, arch: str) -> None:
    """Gives the compilers their usual names, and has them link against the old C++ runtime.

    What that runtime lacks is linked in from the compiler's static one, much as in the manylinux images.
    """
    triple = f"{arch}-conda-linux-gnu"
    (folder / COMPILERS).mkdir()
    for tool in ("cc", "gcc", "c++", "g++"):
        for prefix in ("", f"{arch}-linux-gnu-"):
            (folder / COMPILERS / f"{prefix}{tool}").symlink_to(f"../bin/{triple}-{tool}")
    # Without its own copy, GCC looks for the linker on PATH, where the build puts a wrapper that sees every link.
    (folder / triple / "bin/ld").unlink()
    (folder / COMPILERS / "ld").symlink_to(f"../bin/{triple}-ld")
    (private,) = folder.glob(f"lib/gcc/{triple}/*")
    # It only adds the toolchain's folder to every RPATH.
    (private / "specs").unlink()
    for library, version, archive in (("libstdc++", 6, "libstdc++"), ("libgcc_s", 1, "libgcc")):
        shared, script = private / f"{library}.so.{version}", private / f"{library}.so"
        shared.unlink(missing_ok=True)
        shared.symlink_to(os.path.relpath(folder / OLD_RUNTIME_FOLDER / "lib" / shared.name, private))
        script.unlink()
        script.write_text(f"GROUP ( {shared.name} {archive}.a )\n")
    shutil.rmtree(folder / triple / "sysroot/usr/lib64/locale", ignore_errors=True)
