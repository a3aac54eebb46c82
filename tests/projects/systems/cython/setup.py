from Cython.Build import cythonize
from setuptools import Extension, setup

setup(ext_modules=cythonize([Extension("demo", ["demo.pyx"], include_dirs=["csrc"])]), py_modules=[])
