"""
>>> import tiny
>>> tiny.answer()
42
"""

import importlib
import importlib.util
import pathlib
import sys


def load(name):
    return importlib.import_module(name)


def load_if_there(name):
    return importlib.util.find_spec(name) and importlib.import_module(name)


def compile_kernel(folder, name):
    pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
    pathlib.Path(folder, f"{name}.py").write_text("VALUE = 7\n")
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    return importlib.import_module(name)


def compile_submodule(folder):
    file = pathlib.Path(folder, "made.py").absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("VALUE = 8\n")
    spec = importlib.util.spec_from_file_location("tiny.made", file)
    module = sys.modules["tiny.made"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if sys.version_info >= (3, 99):
    from tiny import future  # noqa: F401
