"""The least that Paddle's own builder takes: no package, no pyproject.toml and no declared dependency."""

from paddle.utils.cpp_extension import CUDAExtension, setup

setup(name="relu_ops", version="0.1", ext_modules=CUDAExtension(sources=["csrc/relu.cc", "csrc/kernel.cu"]))
