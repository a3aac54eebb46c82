"""The files through which a build talks to the compiler wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Both from the work folder's root: a line of JSON for each `Compile`, and a copy of each binary that was linked.
COMPILES = "compiles.jsonl"
LINKED = "linked"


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
    # None where objects are not cached.
    ccache: str | None
    remotes: Sequence[str]
    # A digest of the compilers.
    identity: str


class Compile(NamedTuple):
    # From the checkout's root.
    source: str
    # None for a file that was compiled as part of a link.
    cached: bool | None
    # A flag such as -march=native.
    native_flag: str | None
