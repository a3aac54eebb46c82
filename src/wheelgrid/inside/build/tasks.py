"""The tasks of the build step, as `Job.task`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CompileBytecode:
    # "name.*" also stands for the modules in that package.
    modules: Sequence[str]


@dataclass(frozen=True)
class PrintVersion:
    command: str
    timeout: int


@dataclass(frozen=True)
class Build:
    package: str
    command: str | None
    setup_script: str | None
    backend: str
    backend_path: Sequence[str]
    config_settings: Mapping[str, str]
    # None in a cpu cell.
    cuda_version: str | None
    # nvcc's flags for the matrix's architectures.
    gencode: Sequence[str]
    min_cxx_standard: int | None
    timeout: int
    # A digest of the compilers, for the objects' keys.
    compilers: str
    # Whether the work folder has the same path in every cell.
    fixed_root: bool
    # The platform tag to repair the wheel to, or 'auto', and globs on libraries to leave out of it.
    repair: str | None = None
    repair_exclude: Sequence[str] = ()
    # As in `WrapperSettings`.
    skip_bindings: bool = False
    seed: bool = False
    jobs: int = 1
    cores: int = 1
    memory: int = 0
    memory_per_job: int = 0
