"""Takes its version from git, writes into its own tree, and makes no sdist."""

import os
import subprocess
from pathlib import Path

from setuptools import build_meta


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if os.environ.get("IS_NVIDIA") != "True":
        raise RuntimeError("set IS_NVIDIA=True")
    day = git("log", "-1", "--format=%cd", "--date=format:%Y%m%d")
    version = os.environ.get("PADDLEFLEET_VERSION") or f"0.1.dev{day}+{git('rev-parse', 'HEAD')[:8]}"
    factor_commit = git("-C", "third_party/factor", "rev-parse", "HEAD")
    Path("src/paddlefleet_ops/version.py").write_text(f"VERSION = {version!r}\nFACTOR_COMMIT = {factor_commit!r}\n")
    return build_meta.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory, config_settings=None):
    raise RuntimeError("this package is built from a checkout only")
