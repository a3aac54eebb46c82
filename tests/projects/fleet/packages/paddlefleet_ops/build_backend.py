"""Takes its version from packages/' last commit, records HEAD, writes into its own tree, and makes no sdist."""

import os
import subprocess
from pathlib import Path

from setuptools import build_meta


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if os.environ.get("IS_NVIDIA") != "True":
        raise RuntimeError("set IS_NVIDIA=True")
    day, last = git("log", "-1", "--format=%cd %H", "--date=format:%Y%m%d", "--", "..").split()
    base = Path("../../version.txt").read_text().strip()
    facts = {
        "VERSION": os.environ.get("PADDLEFLEET_VERSION") or f"{base}.dev{day}+{last[:8]}",
        "COMMIT": git("rev-parse", "HEAD"),
        "FACTOR_COMMIT": git("-C", "third_party/factor", "rev-parse", "HEAD"),
    }
    Path("src/paddlefleet_ops/version.py").write_text("".join(f"{name} = {text!r}\n" for name, text in facts.items()))
    return build_meta.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory, config_settings=None):
    raise RuntimeError("this package is built from a checkout only")
