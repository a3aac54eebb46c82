import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class Make(build_ext):
    def build_extension(self, extension):
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["make", f"TARGET={target}", f"PYTHON_INCLUDE={sysconfig.get_path('include')}"], check=True)


setup(ext_modules=[Extension("demo", [])], cmdclass={"build_ext": Make}, py_modules=[])
