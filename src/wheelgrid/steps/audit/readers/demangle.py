"""C++ symbols as a person writes them."""

import re
import subprocess
import sys
from collections.abc import Iterable, Sequence

# A name of 350 bytes can make the demangler spell out gigabytes, and a long one crashes it, so it gets its own process.
_PROGRAM = """
import contextlib, resource, sys, pycxxfilt
resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for name in sys.stdin.buffer.read().decode("latin-1").split("\\0"):
    with contextlib.suppress(ValueError):
        name = name.startswith("_Z") and pycxxfilt.itanium_demangle(name) or name
    sys.stdout.buffer.write(name[:4000].encode("latin-1", "replace") + b"\\0")
"""
_TIMEOUT_SECONDS = 10
_BATCH = 4000
_ANONYMOUS = "(anonymous namespace)"


def demangle(symbols: Sequence[str]) -> dict[str, str]:
    """Returns each symbol's readable form, or the symbol itself where there is none to be had."""
    batches = (symbols[start : start + _BATCH] for start in range(0, len(symbols), _BATCH))
    return {symbol: name for batch in batches for symbol, name in _demangle_batch(batch).items()}


def demangle_kernels(symbols: Iterable[str]) -> dict[str, str]:
    """Returns each kernel's readable name, without the namespace that stands for a module id or for CUB's version."""
    return {symbol: name.replace("_INTERNAL::", "") for symbol, name in demangle(sorted(set(symbols))).items()}


def template_of(name: str) -> str:
    """Returns a demangled kernel's name alone: with no return type, template arguments or parameters."""
    bare, count = name.replace(_ANONYMOUS, "\0").removeprefix("void "), 1
    # A return type that is not spelled `void` has brackets of its own.
    while count and not name.startswith("void "):
        bare, count = re.subn(r"<[^<>]*>", "", bare)
    return re.split(r"[<(]", bare, maxsplit=1)[0].rpartition(" ")[2].replace("\0", _ANONYMOUS) or name


def _demangle_batch(symbols: Sequence[str]) -> dict[str, str]:
    unchanged = {symbol: symbol for symbol in symbols}
    if not any(symbol.startswith("_Z") for symbol in symbols):
        return unchanged
    try:
        output = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM],
            input="\0".join(symbols).encode("latin-1"),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return unchanged
    return dict(zip(symbols, output.decode("latin-1").split("\0")[:-1], strict=True))
