"""The packages that the benchmark builds, and how each tool is told to build them."""

from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Subject:
    # Its cases' names start with this.
    prefix: str
    folder: Path
    tests: str
    edited: str
    framework: str
    version: str
    build_tools: tuple[str, ...]
    arch_variable: str
    archs: tuple[str, ...]
    cases: tuple[str, ...]
    # More lines of wheelgrid's matrix.
    matrix: str = ""


_ORDINARY = {"tests": "tests", "archs": ("8.0", "9.0", "10.0"), "cases": ("cold", "edit", "arch", "nightly")}
_PADDLE = {
    "framework": "paddlepaddle",
    "version": "3.3.1",
    "build_tools": ("setuptools",),
    "arch_variable": "PADDLE_CUDA_ARCH_LIST",
}
ONE_MORE_ARCH = "12.0"
SUBJECTS = {
    "paddle": Subject(
        "paddle-",
        HERE / "packages/paddle",
        edited="csrc/softmax.cu",
        matrix='audit.waive = ["toolkit-library"]',
        **_PADDLE,
        **_ORDINARY,
    ),
    "torch": Subject(
        "torch-",
        HERE / "packages/torch",
        edited="csrc/linear_kernel.cu",
        framework="torch",
        version="2.13.0",
        build_tools=("setuptools", "ninja"),
        arch_variable="TORCH_CUDA_ARCH_LIST",
        **_ORDINARY,
    ),
    "ops": Subject(
        "",
        HERE.parent / "ops",
        tests="tests/cpu",
        edited="csrc/swiglu.cu",
        archs=("8.0", "9.0"),
        cases=("cold", "unchanged", "edit", "nightly"),
        **_PADDLE,
    ),
}
