"""No pyproject.toml and no framework."""

from setuptools import Extension, setup

setup(name="plain", version="1.0", ext_modules=[Extension("plain", ["csrc/plain.c"])])
