"""Libraries that the audit knows by name: the system's, CUDA's and the common frameworks'."""

import re

# What every glibc system that runs Python has.
SYSTEM = frozenset(
    {
        *("ld-linux-x86-64", "ld-linux-aarch64", "libc", "libm", "libmvec", "libdl", "librt", "libpthread"),
        *("libutil", "libresolv", "libanl", "libnsl", "libstdc++", "libgcc_s", "libatomic", "libz"),
    }
)

DRIVER = frozenset({"libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler", "libnvidia-nvvm", "libnvcuvid"})

# Libraries that come with the driver, the toolkit or the compiler, and how their symbols begin.
_INTERFACES = {
    "libcuda": r"cu[A-Z]",
    "libnvidia-ml": r"nvml",
    "libcudart": r"(__)?cuda[A-Z]",
    "libcublas": r"cublas",
    "libcublasLt": r"cublasLt",
    "libcudnn": r"cudnn",
    "libcufft": r"cufft",
    "libcufile": r"cuFile",
    "libcupti": r"cupti",
    "libcurand": r"curand",
    "libcusolver": r"cusolver",
    "libcusparse": r"cusparse",
    "libcusparseLt": r"cusparseLt",
    "libnccl": r"p?nccl",
    "libnvJitLink": r"(__)?nvJitLink",
    "libnvjpeg": r"nvjpeg",
    "libnvrtc": r"nvrtc",
    "libnvToolsExt": r"nvtx",
    "libgomp": r"GOMP_|GOACC_|omp_",
}
PLATFORM = SYSTEM | DRIVER | _INTERFACES.keys()

# Their file names carry the major version of CUDA; those of cuFFT, cuRAND and others do not.
VERSIONED_AS_CUDA = frozenset({"libcudart", "libcublas", "libcublasLt", "libnvrtc", "libnvJitLink"})

FRAMEWORK_LIBRARIES = {
    **dict.fromkeys(("libpaddle", "libphi", "libphi_core", "libphi_gpu"), "paddlepaddle"),
    **dict.fromkeys(("libtorch", "libtorch_cpu", "libtorch_cuda", "libtorch_python", "libc10", "libc10_cuda"), "torch"),
}


def library_stem(name: str) -> str:
    """'libcudart' for libcudart.so.12, and for the copies that wheel repair tools rename with a hash."""
    return re.sub(r"([-.][0-9a-f]{8})*\.so(\..*)?$", "", name.rpartition("/")[2])


def interface_has(stem: str, symbol: str) -> bool:
    return stem in _INTERFACES and re.match(_INTERFACES[stem], symbol) is not None


def is_python_symbol(symbol: str) -> bool:
    return symbol.startswith(("Py", "_Py"))


def framework_family(distribution: str) -> str:
    """One name for the CPU and GPU distributions of a framework."""
    return distribution.removesuffix("-gpu")
