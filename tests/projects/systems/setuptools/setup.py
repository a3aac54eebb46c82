import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup

toolkit = Path(shutil.which("nvcc")).parent.parent
assert (toolkit / "include/cuda_runtime.h").exists()
nvcc = ["nvcc", "-lineinfo", "-O3", "-Xcompiler", "-fPIC"]
subprocess.run([*nvcc, "-c", "csrc/kernel.cu", "-o", "/dev/null"], check=True)
subprocess.run([*nvcc, "-c", "csrc/kernel.cu", "-o", "kernel.o"], check=True)
extension = Extension(
    "demo",
    ["csrc/module.c"],
    extra_objects=["kernel.o"],
    library_dirs=[str(toolkit / "lib64")],
    libraries=["cudart_static", "stdc++"],
)
setup(ext_modules=[extension], py_modules=[])
