"""What wheelgrid knows about each framework: its identity, its variables and how to ask it for a GPU."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from wheelgrid.model.records import FrameworkIdentity, Pin


class Framework(Protocol):
    @property
    def distributions(self) -> tuple[str, ...]:
        """Every name it is published under. They hold the same files, so only one may be installed."""

    @property
    def modules(self) -> tuple[str, ...]:
        """Its top module, then those that a build imports."""

    @property
    def undeclared_requires(self) -> tuple[str, ...]:
        """Packages that importing it needs, and that its metadata leaves out."""

    @property
    def build_tools(self) -> tuple[str, ...]:
        """Packages that its extension builder uses without requiring them."""

    @property
    def gpu_count(self) -> str | None:
        """A Python expression: how many GPUs it sees."""

    def build_variables(self, gpu_archs: Sequence[str]) -> dict[str, str]:
        """Variables that make it build CUDA code for these architectures on a host with no GPU."""

    def identify(self, pin: Pin, wheel: Path) -> FrameworkIdentity:
        """Read from the wheel, without importing it."""


class Paddle:
    distributions = ("paddlepaddle", "paddlepaddle-gpu")
    modules = ("paddle", "paddle.utils.cpp_extension")
    undeclared_requires = ("setuptools",)
    build_tools = ()
    gpu_count = "paddle.device.cuda.device_count()"

    def build_variables(self, gpu_archs: Sequence[str]) -> dict[str, str]:
        # Paddle's builder fails on 9.0a or 9.0+PTX. Without the variable, the compiler wrapper adds the flags.
        plain = gpu_archs and all(re.fullmatch(r"[0-9.]+", arch) for arch in gpu_archs)
        return {"PADDLE_CUDA_ARCH_LIST": ";".join(gpu_archs)} if plain else {}

    def identify(self, pin: Pin, wheel: Path) -> FrameworkIdentity:
        values = _read_assignments(wheel, "paddle/version/__init__.py")
        return _identity(pin, values.get("commit"), values.get("cuda_version"))


class PyTorch:
    distributions = ("torch",)
    modules = ("torch", "torch.utils.cpp_extension")
    undeclared_requires = ()
    # Without ninja it compiles one file at a time.
    build_tools = ("setuptools", "ninja")
    gpu_count = "torch.cuda.device_count()"

    def build_variables(self, gpu_archs: Sequence[str]) -> dict[str, str]:
        return {"FORCE_CUDA": "1"} | ({"TORCH_CUDA_ARCH_LIST": ";".join(gpu_archs)} if gpu_archs else {})

    def identify(self, pin: Pin, wheel: Path) -> FrameworkIdentity:
        values = _read_assignments(wheel, "torch/version.py")
        return _identity(pin, values.get("git_version"), values.get("cuda"))


@dataclass(frozen=True)
class Generic:
    distributions: tuple[str, ...]
    modules: tuple[str, ...] = ()
    undeclared_requires: tuple[str, ...] = ()
    build_tools: tuple[str, ...] = ()
    gpu_count: None = None

    def build_variables(self, gpu_archs: Sequence[str]) -> dict[str, str]:
        return {}

    def identify(self, pin: Pin, wheel: Path) -> FrameworkIdentity:
        # Nightlies often end in their commit: 1.0.dev20260701+93ecba8, or +g93ecba8.
        label = re.search(r"\+(?:.*\.)?g?(?:it)?([0-9a-f]{7,40})$", pin.version)
        return _identity(pin, label[1] if label else None, None)


def framework_named(distribution: str | None) -> Framework:
    if not distribution:
        return Generic(())
    name = canonicalize_name(distribution)
    known: tuple[Framework, ...] = (Paddle(), PyTorch())
    return next((framework for framework in known if name in framework.distributions), Generic((name,)))


def read_specifier(text: str) -> SpecifierSet:
    """A bare version means exactly that version."""
    text = text.strip()
    return SpecifierSet(f"=={text}" if text[:1].isdigit() else text)


def is_exact(specifier: SpecifierSet) -> bool:
    return any(clause.operator in ("==", "===") and "*" not in clause.version for clause in specifier)


def _identity(pin: Pin, commit: str | None, cuda: str | None) -> FrameworkIdentity:
    built_for = cuda if cuda and cuda[0].isdigit() else None
    return FrameworkIdentity(name=pin.name, version=pin.version, sha256=pin.sha256, commit=commit, cuda=built_for)


def _read_assignments(wheel: Path, member: str) -> dict[str, str]:
    with zipfile.ZipFile(wheel) as archive:
        text = archive.read(member).decode(errors="replace") if member in archive.namelist() else ""
    return dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"\n]*)['"]""", text, re.MULTILINE))
