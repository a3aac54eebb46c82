import os
import shutil
import subprocess
from importlib.metadata import version

import paddle
from setuptools import Extension, setup

SOURCES = "src/paddlefleet_ops/_extensions"
cuda = os.environ["CUDA_HOME"]

# Raises unless the cell got the NVSHMEM of its CUDA version.
version("paddle-nvidia-nvshmem-cu13")
archs = os.environ["PADDLE_CUDA_ARCH_LIST"].replace(".", "").split(";")


def nvcc(archs, *arguments):
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    flags = ["-Xcompiler", "-fPIC", "-Ithird_party/factor"]
    subprocess.run([f"{cuda}/bin/nvcc", *targets, *flags, f"{SOURCES}/scale.cu", *arguments], check=True)


nvcc(archs, "-c", "-o", "scale.o")
# Two libraries that are built apart, and leave out 8.0.
nvcc([arch for arch in archs if arch != "80"], "-shared", "-o", "src/paddlefleet_ops/deep_ep_cpp.so")
shutil.copy("src/paddlefleet_ops/deep_ep_cpp.so", "src/paddlefleet_ops/hybrid_ep_cpp.so")

native = Extension(
    "paddlefleet_ops._native",
    [f"{SOURCES}/module.c"],
    define_macros=[("PADDLE_VERSION", f'"{paddle.__version__}"')],
    extra_objects=["scale.o"],
    extra_link_args=[f"-L{cuda}/lib64", "-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-lpthread"],
)
setup(packages=["paddlefleet_ops"], package_dir={"": "src"}, package_data={"": ["*.so"]}, ext_modules=[native])
