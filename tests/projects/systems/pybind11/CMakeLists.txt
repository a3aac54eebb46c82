cmake_minimum_required(VERSION 3.24)
project(demo LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(demo csrc/demo.cpp)
install(TARGETS demo DESTINATION .)
