"""Builds the operators into one library inside the package, with Paddle's own builder."""

import os
import re
from importlib import metadata
from pathlib import Path

import paddle
from paddle.utils.cpp_extension import BuildExtension, CUDAExtension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"


def paddle_distribution() -> str:
    try:
        metadata.distribution("paddlepaddle-gpu")
    except metadata.PackageNotFoundError:
        return "paddlepaddle"
    return "paddlepaddle-gpu"


def architecture_flags(architectures: str) -> list[str]:
    flags = []
    for architecture in dict.fromkeys(re.findall(r"[^;,\s]+", architectures)):
        match = re.fullmatch(r"(\d+)\.?(\d[af]?)(\+PTX)?", architecture)
        if match is None:
            raise SystemExit(f"error: PADDLE_CUDA_ARCH_LIST: {architecture!r} is not like 8.0, 9.0a or 9.0+PTX")
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def operator_library() -> Extension:
    # CPU Paddle ignores the variable, and GPU Paddle would add its own flags to these; so neither sees it.
    architectures = os.environ.pop("PADDLE_CUDA_ARCH_LIST", "").strip()
    # wheelgrid leaves that variable out for lists that Paddle cannot read, such as 9.0a.
    architectures = architectures or os.environ.get("WHEELGRID_GPU_ARCHS") or DEFAULT_ARCHITECTURES
    library = CUDAExtension(
        sources=sorted(str(path) for path in Path("csrc").iterdir() if path.suffix in {".cc", ".cu"}),
        extra_compile_args={
            "cxx": ["-O2", "-g0", f"-DOPS_PADDLE_HAS_CUDA={int(paddle.is_compiled_with_cuda())}"],
            "nvcc": ["-O2", *architecture_flags(architectures)],
        },
    )
    # CUDA 13 moved Thrust, which Paddle's headers include; Paddle 3.2 does not look there yet.
    library.include_dirs += [f"{folder}/cccl" for folder in library.include_dirs if Path(folder, "cccl").is_dir()]
    library.name = "wheelgrid_ops.libwheelgrid_ops"
    library.runtime_library_dirs = ["$ORIGIN/../paddle/base", "$ORIGIN/../paddle/libs"]
    # A private copy of the CUDA runtime loads where there is no toolkit, and cannot clash with Paddle's.
    library.extra_link_args = [flag for flag in library.extra_link_args if flag != "-lcudart"]
    library.extra_link_args += ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]
    return library


def without_rpaths(command: list[str]) -> list[str]:
    kept = []
    words = iter(command)
    for word in words:
        if word in {"-Wl,-rpath", "-Wl,--rpath", "-Wl,-R"}:
            next(words, None)
        elif not re.match(r"-Wl,(--?rpath[,=]|-R)", word):
            kept.append(word)
    return kept


class BuildLibrary(BuildExtension):
    """Paddle's builder, less what it would leave in the wheel."""

    def run(self) -> None:
        # Paddle's run() loads the library to write a Python stub, in some versions. The package has its own.
        build_ext.run(self)

    def build_extensions(self) -> None:
        # Paddle carries on after a compile error, and would link an earlier build's object if there were one.
        self.remove_intermediates()
        self.force = True
        # conda's and pyenv's Pythons ask for their own folder in the RPATH.
        for name in ("linker_so", "linker_so_cxx"):
            if command := getattr(self.compiler, name, None):
                setattr(self.compiler, name, without_rpaths(command))
        super().build_extensions()
        self.remove_intermediates()

    def remove_intermediates(self) -> None:
        for pattern in ("*.o", "version.txt"):
            for path in list(Path(self.build_lib).rglob(pattern)):
                path.unlink()


setup(
    # Paddle imports setuptools, but requires it only from Python 3.12.
    install_requires=[paddle_distribution(), "setuptools"],
    ext_modules=[operator_library()],
    cmdclass={"build_ext": BuildLibrary},
)
