"""The instructions in an object or a library, without paths, addresses and generated names."""

import re
import subprocess
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile


def host_functions(path):
    """Each function's instructions, by its name."""
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", "--no-addresses", path], text=True)
    functions = {}
    for name, body in re.findall(r"(?m)^<(.*)>:\n((?:\t.*\n)*)", listing):
        if name.endswith("@plt") or name.startswith(".plt") or "@plt-" in name:
            continue
        # Padding, and where a target lies, depend on the lengths of names and paths.
        body = re.sub(r"(?m)^\t((cs |data16 )*nop|xchg +%ax,%ax).*", "", body)
        body = re.sub(r"-?0x[0-9a-f]+\(%rip\)|<.*>|#.*", "", body)
        functions.setdefault(name, []).extend(body.split())
    return functions


def kernels(path, toolkit):
    """The architecture and the bytes of each kernel, in sorted order."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [toolkit / "bin/cuobjdump", "-xelf", "all", Path(path).resolve()], cwd=folder, capture_output=True
        )
        for cubin in Path(folder).iterdir():
            with cubin.open("rb") as file:
                code = [
                    section.data() for section in ELFFile(file).iter_sections() if section.name.startswith(".text.")
                ]
            found += [(re.search(r"sm_\w+", cubin.name)[0], text) for text in code]
    return sorted(found)


def machine_code(path, toolkit):
    return sorted(host_functions(path).values()), kernels(path, toolkit)
