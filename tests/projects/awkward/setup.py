"""Laid over `tiny`: an extension that fails on demand, a namespace package, and tests that ship in the wheel."""

import tinyfw
from setuptools import Extension, setup

native = Extension("tiny._native", ["csrc/module.c", "csrc/core.c"], include_dirs=[tinyfw.get_include()])
setup(ext_modules=[native, Extension("tiny._moody", ["csrc/moody.c"])])
