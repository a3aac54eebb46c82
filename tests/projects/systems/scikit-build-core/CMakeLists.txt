cmake_minimum_required(VERSION 3.24)
project(demo LANGUAGES C CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
python_add_library(demo MODULE WITH_SOABI csrc/module.c csrc/kernel.cu)
set_target_properties(demo PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
string(LENGTH "${CMAKE_SOURCE_DIR}/" SOURCE_PATH_SIZE)
target_compile_definitions(demo PRIVATE SOURCE_PATH_SIZE=${SOURCE_PATH_SIZE})
install(TARGETS demo DESTINATION .)
