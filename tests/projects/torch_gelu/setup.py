from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="quick_gelu",
    version="1.0",
    packages=["quick_gelu"],
    ext_modules=[
        CUDAExtension(
            "quick_gelu._C",
            ["csrc/gelu.cpp", "csrc/gelu_kernel.cu"],
            extra_compile_args={"cxx": ["-O2", "-std=c++17"], "nvcc": ["-O2", "-std=c++17"]},
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    install_requires=["torch"],
    extras_require={"test": ["numpy", "pytest"]},
)
