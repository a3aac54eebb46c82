cmake_minimum_required(VERSION 3.24)
project(kernels LANGUAGES C CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
python_add_library(kernels MODULE WITH_SOABI csrc/module.c csrc/kernel.cu)
install(TARGETS kernels DESTINATION .)
