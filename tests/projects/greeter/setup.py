"""C++ that needs a newer libstdc++ than glibc 2.28 comes with, and OpenMP, which no manylinux policy includes."""

from setuptools import Extension, setup

native = Extension(
    "greeter._native",
    ["csrc/greet.cc"],
    extra_compile_args=["-std=c++17", "-fopenmp"],
    extra_link_args=["-fopenmp"],
)
setup(name="greeter", version="1.0", packages=["greeter"], ext_modules=[native])
