"""The files through which a build talks to the compiler wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Both from the work folder's root: a line of JSON for each `Compile`, and a copy of each binary that was linked.
COMPILES = "compiles.jsonl"
LINKED = "linked"
# Folders of the host: the pool, the cache, and what comes from and goes to the shared cache. Only the first is sure.
SLOTS, OBJECTS, EARLIER_OBJECTS, USED_OBJECTS = "slots", "objects", "objects-earlier", "objects-used"


class WrapperSettings(NamedTuple):
    """The contents of compiler.json. It is no dataclass, since that module would slow down each call of a compiler."""

    root: str
    # Whether `root` is the same in every cell.
    fixed_root: bool
    # The flags that setuptools inherits from Python, and their spelling for every Python.
    python_flags: Sequence[str]
    common_flags: Sequence[str]
    python_includes: Sequence[str]
    # Folders, each with the path that it is given in commands.
    moves: Sequence[Sequence[str]]
    gencode: Sequence[str]
    min_cxx_standard: int | None
    # Whether to leave out a framework's Python bindings where they are unused, and to give nvcc a random seed.
    skip_bindings: bool
    seed: bool
    # The compilers that this build may run at once, and the host's cores and bytes.
    jobs: int
    cores: int
    memory: int
    memory_per_job: int
    # A digest of the compilers.
    identity: str


class Compile(NamedTuple):
    # From the checkout's root.
    source: str
    # None for a file that was compiled as part of a link.
    cached: bool | None
    # A flag such as -march=native.
    native_flag: str | None = None
    # Summed over its processes, and the most that one of them took.
    seconds: float = 0
    peak_memory: int = 0
    steps_run: Sequence[str] = ()
    steps_cached: int = 0
    missed_because: str | None = None
    without_bindings: bool = False
