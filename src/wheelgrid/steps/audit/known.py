"""Libraries that the audit knows by name: the system's, CUDA's and the common frameworks'."""

import re

# What every glibc system that runs Python has.
SYSTEM = frozenset(
    {
        *("ld-linux-x86-64.so.2", "ld-linux-aarch64.so.1", "libc.so.6", "libm.so.6", "libmvec.so.1", "libdl.so.2"),
        *("librt.so.1", "libpthread.so.0", "libutil.so.1", "libresolv.so.2", "libanl.so.1", "libnsl.so.1"),
        *("libstdc++.so.6", "libgcc_s.so.1", "libatomic.so.1", "libz.so.1"),
    }
)
# What the manylinux policies let a wheel link besides.
DESKTOP = frozenset(
    {
        *("libX11.so.6", "libXext.so.6", "libXrender.so.1", "libICE.so.6", "libSM.so.6", "libGL.so.1"),
        *("libglib-2.0.so.0", "libgobject-2.0.so.0", "libgthread-2.0.so.0", "libexpat.so.1"),
    }
)
# Most systems have these, but a slim container does not.
USUAL = re.compile(r"libgomp\.so\.1|libpython3[0-9.t]*\.so[0-9.]*")

DRIVER = frozenset({"libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler", "libnvidia-nvvm", "libnvcuvid"})
# What a CUDA image has, and a machine with only the driver does not.
TOOLKIT = re.compile(
    r"lib(cu(dart|blas|dnn|dss|fft|file|pti|rand|solver|sparse|tensor)|nccl|npp"
    r"|nv(JitLink|ToolsExt|blas|fatbin|infer|jpeg|rtc|shmem|tx|vm))"
)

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

# Their file names carry the major version of CUDA; those of cuFFT, cuRAND and others do not.
VERSIONED_AS_CUDA = frozenset({"libcudart", "libcublas", "libcublasLt", "libnvrtc", "libnvJitLink"})

FRAMEWORK_LIBRARIES = {
    **dict.fromkeys(("libpaddle", "libphi", "libphi_core", "libphi_gpu"), "paddlepaddle"),
    **dict.fromkeys(("libtorch", "libtorch_cpu", "libtorch_cuda", "libtorch_python", "libc10", "libc10_cuda"), "torch"),
}


def library_stem(name: str) -> str:
    """Returns 'libcudart' for libcudart.so.12, and for the copies that wheel repair tools rename with a hash."""
    return re.sub(r"([-.][0-9a-f]{8})*\.so(\..*)?$", "", name.rpartition("/")[2])


def is_system(name: str) -> bool:
    """Returns whether a plain system with the NVIDIA driver has a library of this very name."""
    driver = re.fullmatch(r"lib(cuda|nvidia-[a-z-]+|nvcuvid|nvoptix)\.so(\.[0-9])?", name)
    other_platform = name.startswith(("libc.musl-", "ld-musl-", "ld-linux", "ld64.so"))
    return name in SYSTEM or driver is not None or other_platform


def has_interface(name: str) -> bool:
    """Returns whether the audit knows how this library's symbols begin."""
    return library_stem(name) in _INTERFACES


def interface_has(name: str, symbol: str) -> bool:
    """Returns whether the symbol begins as those of this library do."""
    stem = library_stem(name)
    return stem in _INTERFACES and re.match(_INTERFACES[stem], symbol) is not None


def is_python_symbol(symbol: str) -> bool:
    """Returns whether the interpreter defines it."""
    return symbol.startswith(("Py", "_Py"))


def framework_family(distribution: str) -> str:
    """Returns one name for the CPU and GPU distributions of a framework."""
    return distribution.removesuffix("-gpu")
