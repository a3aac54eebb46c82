"""build.repair, with the real auditwheel and the pinned compiler for glibc 2.28."""

import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from support.project import PROJECTS, PYTHON
from support.wheels import make_wheel

from wheelgrid.environment.images.recipe import read_pins
from wheelgrid.environment.images.toolchains import cached_toolchain
from wheelgrid.environment.venv import unpack
from wheelgrid.inside.build.repair import repair
from wheelgrid.inside.workspace import ProblemError
from wheelgrid.model.axes import python_abi

GREET = """\
import ctypes, greeter
print(ctypes.cast(ctypes.CDLL(None).gnu_get_libc_version, ctypes.CFUNCTYPE(ctypes.c_char_p))().decode())
print(greeter.greet("/usr"), "libstdc++.so.6.0.25" in open("/proc/self/maps").read())
try:
    greeter.greet("/nowhere")
except OSError:
    print("raised")
"""


def on_glibc_2_28(machine, python, site, code):
    """Runs the pinned Python under glibc 2.28's own loader and libraries, with GCC 8's C++ runtime."""
    toolchain = cached_toolchain(machine, "manylinux", read_pins("x86_64", "manylinux"), "x86_64")
    home = cached_toolchain(machine, python_abi(python), read_pins("x86_64", python_abi(python)), "x86_64")
    glibc = toolchain / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [glibc / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", f"{glibc}:{toolchain}/old/lib"]
    # Python's own RPATH leads to a newer runtime.
    env = {
        "PYTHONPATH": str(site),
        "LD_PRELOAD": f"{toolchain}/old/lib/libgcc_s.so.1 {toolchain}/old/lib/libstdc++.so.6",
    }
    return subprocess.run([*loader, home / "bin/python", "-c", code], env=env, capture_output=True, text=True)


def shown_policy(wheel):
    shown = subprocess.run([sys.executable, "-m", "auditwheel", "show", wheel], capture_output=True, text=True).stdout
    return " ".join(shown.split()).partition('following platform tag: "')[2].partition('"')[0]


@pytest.mark.own_objects
def test_a_repaired_wheel_is_manylinux_2_28_and_runs_on_that_glibc_where_an_unrepaired_one_does_not(
    blank, machine, tmp_path
):
    project = blank.copy_from(PROJECTS / "greeter").configure(
        matrix={"cuda": "cpu", "python": PYTHON}, test={"paths": "tests", "gpus": 0}
    )
    project.commit()
    unpack(project.wheelgrid("build").wheel(), tmp_path / "plain")
    assert "not found (required by" in on_glibc_2_28(machine, PYTHON, tmp_path / "plain/site", GREET).stderr

    result = project.configure(build={"repair": True}).wheelgrid("run")
    wheel, record = result.wheel(), result.record()
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    assert "manylinux_2_17_x86_64" <= shown_policy(wheel) <= "manylinux_2_28_x86_64"
    assert (record["status"], record["audit"]["findings"]) == ("passed", [])
    assert record["wheel"]["compiled"] == ["csrc/greet.cc"]
    unpack(wheel, tmp_path / "repaired")
    assert [path.name[:8] for path in tmp_path.glob("repaired/site/greeter.libs/*")] == ["libgomp-"]
    ran = on_glibc_2_28(machine, PYTHON, tmp_path / "repaired/site", GREET)
    assert ran.stdout.split("\n") == ["2.28", "hello usr 1 True", "raised", ""], ran.stderr


@pytest.mark.slow
def test_only_what_nothing_else_provides_is_copied_in(tmp_path):
    libraries, site = tmp_path / "libraries", tmp_path / "env/site"
    libraries.mkdir()
    provided = ["libcuda.so.1", "libfw.so", "libcublasLt.so.13", "libcudart.so.13", "libnvJitLink.so.13", "libmine.so"]
    copied = ["libcufft.so.12", "libnccl.so.2", "libtool.so"]

    def link(name, *needed):
        command = ["gcc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed", f"-Wl,-soname,{name}"]
        subprocess.run([*command, "-o", name, *needed], cwd=libraries, check=True)
        return (libraries / name).read_bytes()

    for name in provided + copied:
        link(name)
    installed = {
        "fw": ("libfw.so", ["bundle[blas]", 'nccl; extra == "many"']),
        "bundle": ("__init__.py", ['blas; extra == "blas"', 'fft; extra == "fft"']),
        "blas": ("libcublasLt.so.13", []),
        "fft": ("libcufft.so.12", []),
        "nccl": ("libnccl.so.2", []),
        "build-tool": ("libtool.so", []),
    }
    for name, (file, requires) in installed.items():
        unpack(make_wheel(tmp_path / "wheels", name, "1", {f"{name}/{file}": ""}, requires=requires), site.parent)
    tools = f"{sys.executable.rpartition('/')[0]}:/usr/bin:/bin"
    requires = ["nvidia-cuda-runtime-cu13>=13", "cuda-toolkit[nvjitlink]", 'nvidia-cufft; extra == "fft"']
    files = {"ext/_c.so": link("_c.so", *provided, *copied)}

    def repaired(name, search):
        root = tmp_path / name
        make_wheel(root / "out", "ext", "1", files, tag="py3-none-linux_x86_64", requires=requires)
        job, env = SimpleNamespace(framework=SimpleNamespace(name="fw")), {"PATH": tools, "LD_LIBRARY_PATH": search}
        workspace = SimpleNamespace(root=root, source=root, site=site, python=sys.executable, env=env, job=job)
        repair(workspace, root / "out", "manylinux_2_28_x86_64", ["libmine*"])
        return zipfile.ZipFile(root / "out/ext-1-py3-none-manylinux_2_28_x86_64.whl").namelist()

    inside = [name.removeprefix("ext.libs/") for name in repaired("found", str(libraries)) if ".libs/lib" in name]
    assert sorted(name.partition("-")[0] for name in inside) == [name.partition(".")[0] for name in copied]
    with pytest.raises(ProblemError) as raised:
        repaired("missing", "")
    assert "is neither at hand nor in a requirement" in raised.value.result["problem"]
