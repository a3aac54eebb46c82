import os

from paddle.utils.cpp_extension import CUDAExtension, setup

archs = os.environ.get("PADDLE_CUDA_ARCH_LIST", "8.0").replace(".", "").split(";")
gencode = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]

setup(
    name="row_ops",
    version="0.1",
    install_requires=["paddlepaddle", "setuptools"],
    ext_modules=CUDAExtension(
        sources=["csrc/rms_norm.cu", "csrc/softmax.cu"],
        extra_compile_args={"cxx": ["-O3"], "nvcc": ["-O3", "--use_fast_math", *gencode]},
    ),
)
