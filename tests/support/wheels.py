"""Small real wheels, among them `tinyfw`: a stand-in framework with one header."""

import base64
import hashlib
import zipfile
from pathlib import Path


def make_wheel(folder, name, version, files, *, tag="py3-none-any", requires=(), filename=None):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {text}" for text in requires]
    members = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members = {path: data.encode() if isinstance(data, str) else data for path, data in members.items()}
    record = [record_line(path, data) for path, data in members.items()]
    members[f"{stem}.dist-info/RECORD"] = "\n".join([*record, f"{stem}.dist-info/RECORD,,", ""]).encode()
    path = Path(folder, filename or f"{stem}-{tag}.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(zipfile.ZipInfo(member), data)
    return path


def record_line(path, data):
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(data)}"


def make_framework(folder, version="1.0", *, header="#define TINYFW_ANSWER 42\n", files=None, **details):
    module = f"""\
import os

__version__ = "{version}"


def get_include():
    return os.path.join(os.path.dirname(__file__), "include")
"""
    members = {"tinyfw/__init__.py": module, "tinyfw/include/tinyfw.h": header, **(files or {})}
    return make_wheel(folder, "tinyfw", version, members, **details)


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
