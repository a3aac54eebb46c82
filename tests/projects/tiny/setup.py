"""Like a real extension it imports its framework, and gives nvcc no architecture of its own."""

import os
import subprocess

import tinyfw
from setuptools import Extension, setup

objects, link = [], []
if cuda := os.environ.get("CUDA_HOME"):
    nvcc = [f"{cuda}/bin/nvcc", "-Xcompiler", "-fPIC", "-c", "csrc/kernel.cu", "-o", "kernel.o"]
    subprocess.run(nvcc, check=True)
    objects, link = ["kernel.o"], [f"-L{cuda}/lib64", "-lcudart_static", "-lstdc++", "-ldl", "-lrt", "-lpthread"]

native = Extension(
    "tiny._native",
    ["csrc/module.c", "csrc/core.c"],
    include_dirs=["include", tinyfw.get_include()],
    extra_objects=objects,
    extra_link_args=link,
)
setup(ext_modules=[native])
