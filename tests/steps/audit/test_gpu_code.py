import re
import subprocess

import pytest
from steps.audit.helpers import KERNEL, MACHINE, NO_KERNEL, SUFFIXED, codes, gencode, only

from wheelgrid.base.errors import ConfigError

LIBRARY = "demo/libkernels.so"


@pytest.fixture
def suffixed(cuda_compiler):
    return cuda_compiler.nvcc(KERNEL, *gencode(*SUFFIXED), "-Xfatbin=-compress-all", cuda="cu132")


def test_a_sound_wheel_has_no_findings(audit, kernels):
    result = audit({LIBRARY: kernels}, gpu_archs=("8.0", "9.0+PTX"), cuda="cu130", python="3.12", arch=MACHINE)
    assert result.findings == ()
    assert result.gpu_code == {LIBRARY: ("sm_80", "sm_90", "compute_90")}


@pytest.mark.parametrize(
    ("cuda", "flags"),
    [
        ("cu129", ("-Xfatbin=-compress-all",)),
        ("cu130", ("--no-compress",)),
        ("cu132", ("-Xfatbin=-compress-all",)),
    ],
    ids=["lz4", "uncompressed", "zstd"],
)
def test_targets_agree_with_cuobjdump(audit, cuda_compiler, cuda_home, cuda, flags):
    library = cuda_compiler.nvcc(KERNEL, *gencode(*SUFFIXED), *flags, cuda=cuda)
    command = [cuda_home("cu132") / "bin/cuobjdump", "-symbols", "-ptx", library]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    images = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", dump)
    expected = {f"{'sm' if kind == 'elf' else 'compute'}_{number}" for kind, number in images}
    result = audit({LIBRARY: library}, cuda=cuda)
    assert set(result.gpu_code[LIBRARY]) == expected == set(SUFFIXED)
    assert result.findings == ()


@pytest.mark.parametrize("expected", [{"cuda": "cu130"}, {"gpu_archs": ("8.0",)}])
def test_a_cuda_wheel_without_kernels_fails(audit, plain, expected):
    assert "no GPU kernels" in only(audit({LIBRARY: plain}, **expected), "no-kernels")


def test_empty_images_are_not_kernels(audit, cuda_compiler):
    result = audit({LIBRARY: cuda_compiler.nvcc(NO_KERNEL, "-arch=sm_80")}, gpu_archs=("8.0",))
    assert "nvcc ran" in only(result, "no-kernels")


@pytest.mark.parametrize("expected", [{}, {"cuda": "cpu", "gpu_archs": ("8.0",)}])
def test_kernels_are_needed_only_when_asked_for(audit, plain, expected):
    assert audit({LIBRARY: plain}, **expected).findings == ()


def test_a_missing_architecture_fails_and_lists_what_was_found(audit, kernels):
    message = only(audit({LIBRARY: kernels}, gpu_archs=("8.0+PTX", "9.0", "10.0")), "gpu-arch-missing")
    assert "no kernels for compute_80, sm_100; found sm_80, sm_90, compute_90" in message
    assert "audit.library-archs" in message


@pytest.mark.parametrize(
    ("arch", "served"),
    [
        *((arch, True) for arch in ("9.0", "9.0a", "10.0", "10.3", "10.0f+PTX")),
        *((arch, False) for arch in ("8.6", "10.0a", "10.0+PTX", "12.0")),
    ],
)
def test_which_architectures_suffixed_code_serves(audit, suffixed, arch, served):
    assert codes(audit({LIBRARY: suffixed}, gpu_archs=(arch,))) == ["gpu-arch-extra" if served else "gpu-arch-missing"]


def test_architectures_that_were_not_asked_for_are_named(audit, kernels):
    result = audit({LIBRARY: kernels}, gpu_archs=("8.0",))
    assert "also has kernels for sm_90," in only(result, "gpu-arch-extra") and not result.errors
    assert audit({LIBRARY: kernels}, gpu_archs=("8.0", "9.0")).findings == ()
    assert "set its variable in build.env" in only(audit({LIBRARY: kernels}, gpu_archs=("8.6",)), "gpu-arch-missing")


def test_relocatable_code_keeps_its_ptx(audit, cuda_compiler):
    result = audit({LIBRARY: cuda_compiler.nvcc(KERNEL, "-rdc=true", "-arch=sm_80")}, cuda="cu130")
    assert (result.findings, result.gpu_code) == ((), {LIBRARY: ("sm_80", "compute_80")})


def test_loose_device_files_count_together(audit, cuda_compiler):
    kinds = {"cubin": "sm_80", "fatbin": "sm_86", "ptx": "sm_80"}
    files = {f"demo/k.{kind}": cuda_compiler.device_file(kind, arch) for kind, arch in kinds.items()}
    assert audit(files, gpu_archs=("8.0+PTX", "8.6")).findings == ()
    assert "no kernels for sm_90" in only(audit(files, gpu_archs=("9.0",)), "gpu-arch-missing")


def test_a_library_may_serve_fewer_architectures(audit, kernels, suffixed):
    files = {"demo/libold.so": kernels, "demo/libnew.so": suffixed}
    asked = ("8.0", "10.0")
    assert [finding.member for finding in audit(files, gpu_archs=asked).errors] == ["demo/libold.so"]
    # 12.0 was not asked for in this run, so it is not required.
    assert audit(files, gpu_archs=asked, library_archs={"libold*": ("8.0", "12.0")}).errors == ()
    (error,) = audit(files, gpu_archs=asked, library_archs={"demo/libold*": ("10.0",)}).errors
    assert error.code == "gpu-arch-missing"


def test_a_named_library_must_exist_and_hold_kernels(audit, kernels, plain):
    files = {LIBRARY: kernels, "demo/libhost.so": plain}
    assert "'libkernal*'" in only(audit(files, library_archs={"libkernal*": ("8.0",)}), "library-archs-unmatched")
    assert "found none" in only(audit(files, library_archs={"libhost.so": ("8.0",)}), "gpu-arch-missing")


@pytest.mark.parametrize("cuda", ["cu130", "cpu"])
def test_a_shared_runtime_of_another_major_fails(audit, cuda_compiler, cuda):
    files = {LIBRARY: cuda_compiler.nvcc(KERNEL, "-arch=sm_80", "-cudart=shared", cuda="cu129")}
    assert codes(audit(files, cuda="cu126")) == ["toolkit-library"]
    major, _ = audit(files, cuda=cuda).errors
    assert (major.code, "links libcudart.so.12" in major.message) == ("cuda-major", True)


@pytest.mark.parametrize(
    ("built", "target", "asked"),
    [("cu129", "sm_80", "cu130"), ("cu130", "sm_80", "cu129"), ("cu130", "compute_80", "cu129")],
)
def test_a_static_runtime_of_another_major_fails(audit, cuda_compiler, built, target, asked):
    result = audit({LIBRARY: cuda_compiler.nvcc(KERNEL, *gencode(target), cuda=built)}, cuda=asked)
    assert f"compiled by CUDA {built[2:4]}" in only(result, "cuda-major")


def test_waivers_apply_by_code_and_by_member(audit, kernels):
    files = {"demo/liba.so": kernels, "demo/libb.so": kernels}
    result = audit(files, gpu_archs=("10.0",), waive=("gpu-arch-missing:liba*", "glibc"))
    assert [(f.member, f.severity) for f in result.findings] == [
        ("demo/libb.so", "error"),
        ("demo/liba.so", "waived"),
    ]
    assert audit(files, gpu_archs=("10.0",), waive=("gpu-arch-missing",)).errors == ()


def test_a_mistyped_waiver_gets_a_suggestion(audit, plain):
    with pytest.raises(ConfigError, match="Did you mean 'no-kernels'"):
        audit({LIBRARY: plain}, waive=("no-kernel",))
