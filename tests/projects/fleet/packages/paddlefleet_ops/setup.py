import os
import subprocess
from importlib.metadata import version

import paddle
from setuptools import Extension, setup

SOURCES = "src/paddlefleet_ops/_extensions"
cuda = os.environ["CUDA_HOME"]

# Raises unless the cell got the NVSHMEM of its CUDA version.
version("paddle-nvidia-nvshmem-cu13")
archs = os.environ["PADDLE_CUDA_ARCH_LIST"].replace(".", "").split(";")
targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
nvcc = [f"{cuda}/bin/nvcc", *targets, "-Xcompiler", "-fPIC", "-Ithird_party/factor"]
subprocess.run([*nvcc, "-c", f"{SOURCES}/scale.cu", "-o", "scale.o"], check=True)

native = Extension(
    "paddlefleet_ops._native",
    [f"{SOURCES}/module.c"],
    define_macros=[("PADDLE_VERSION", f'"{paddle.__version__}"')],
    extra_objects=["scale.o"],
    extra_link_args=[f"-L{cuda}/lib64", "-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-lpthread"],
)
setup(packages=["paddlefleet_ops"], package_dir={"": "src"}, ext_modules=[native])
