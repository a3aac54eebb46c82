from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="fused_linear",
    version="0.1",
    packages=["fused_linear"],
    install_requires=["torch"],
    ext_modules=[
        CUDAExtension(
            "fused_linear._C",
            ["csrc/linear.cpp", "csrc/linear_kernel.cu"],
            extra_compile_args={"cxx": ["-O3"], "nvcc": ["-O3", "--use_fast_math"]},
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
