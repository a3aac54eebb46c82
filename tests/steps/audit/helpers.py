"""Compiling tiny real libraries, and packing them into wheels."""

import base64
import hashlib
import platform
import subprocess
import zipfile

MACHINE = platform.machine()
OTHER_MACHINE = "aarch64" if MACHINE == "x86_64" else "x86_64"
PLATFORM = f"linux_{MACHINE}"

KERNEL = """
__global__ void add_one(float* values) { values[threadIdx.x] += 1; }
extern "C" void launch(float* values) { add_one<<<1, 1>>>(values); }
"""
NO_KERNEL = 'extern "C" int devices() { int count = 0; cudaGetDeviceCount(&count); return count; }'
SUFFIXED = ("sm_80", "sm_90a", "sm_100f", "compute_100f")
PLAIN = "int answer() { return 42; }"


def gencode(*codes):
    """nvcc's flags for targets such as sm_90a and compute_90."""
    return tuple(f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes)


class Compiler:
    """Compiles each distinct library once."""

    def __init__(self, folder, cuda_home=None):
        self.folder = folder
        self.cuda_home = cuda_home

    def cxx(self, source, *flags, name="libdemo.so"):
        command = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-Wl,--no-as-needed"]
        return self._compile(command, "source.cc", source, flags, name)

    def nvcc(self, source, *flags, cuda="cu130"):
        home = self.cuda_home(cuda)
        command = [home / "bin/nvcc", "-shared", "-Xcompiler=-fPIC", f"-L{home / 'lib64'}"]
        return self._compile(command, "source.cu", source, flags, "libkernels.so")

    def device_file(self, kind, arch):
        command = [self.cuda_home("cu130") / "bin/nvcc", f"-{kind}", f"-arch={arch}"]
        return self._compile(command, "source.cu", KERNEL, (), f"kernels.{kind}")

    def _compile(self, command, source_name, source, flags, name):
        folder = self.folder / hashlib.sha256(repr((command, source, flags)).encode()).hexdigest()[:16]
        if not (folder / name).exists():
            folder.mkdir(exist_ok=True)
            (folder / source_name).write_text(source)
            subprocess.run([*command, source_name, *flags, "-o", name], cwd=folder, check=True)
        return folder / name


def pack(folder, files, *, name="demo", version="1.0", tag=f"cp312-cp312-{PLATFORM}", requires=(), headers=""):
    """A sound wheel of `files`, which maps each member to its bytes or to a path."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}"
    members = {member: data if isinstance(data, bytes) else data.read_bytes() for member, data in files.items()}
    members[f"{info}/METADATA"] = (metadata + "".join(f"Requires-Dist: {r}\n" for r in requires)).encode()
    members[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()
    rows = [f"{member},sha256={_digest(data)},{len(data)}\n" for member, data in members.items()]
    members[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    return _write(folder / f"{name}-{version}-{tag}.whl", members)


def tamper(wheel, changes):
    """Replace, add or (with None) remove members, leaving RECORD as it was."""
    with zipfile.ZipFile(wheel) as archive:
        members = {member: archive.read(member) for member in archive.namelist()} | changes
    return _write(wheel, {member: data for member, data in members.items() if data is not None})


def _write(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    return path


def _digest(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def codes(result):
    return [finding.code for finding in result.findings]


def only(result, code):
    """The message of the result's one finding, which must have this code."""
    assert codes(result) == [code], result.findings
    return result.findings[0].message
